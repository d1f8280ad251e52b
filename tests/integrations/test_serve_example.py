import random
import runpy
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

EXAMPLE = str(Path(__file__).parents[2] / "examples" / "serve.py")
serve = SimpleNamespace(**runpy.run_path(EXAMPLE))


def small_model(device, dtype):
    return serve.random_llama(device, dtype, layers=2, heads=4, kv_heads=2, vocabulary=500)


def random_prompts(*lengths):
    rng = random.Random(0)
    return [rng.choices(range(500), k=length) for length in lengths]


def answers_of(model, prompts, new_tokens, stop=None, graph=False, **sizes):
    engine = serve.Engine(model, page_size=16, graph=graph, **sizes)
    engine.caches.fill_(float("nan"))
    answers = engine.generate(prompts, new_tokens, stop)
    assert sorted(engine.free_pages) == list(range(sizes["pages"]))
    return answers


def test_smollm_writes_what_it_writes_in_transformers(hub):
    transformers = pytest.importorskip("transformers")
    model = transformers.AutoModelForCausalLM.from_pretrained(serve.SMOLLM, dtype=torch.float32)
    tokenizer = transformers.AutoTokenizer.from_pretrained(serve.SMOLLM, padding_side="left")
    chats = [[{"role": "user", "content": question}] for question in serve.QUESTIONS[:3]]
    inputs = tokenizer.apply_chat_template(chats, add_generation_prompt=True, padding=True, return_tensors="pt")
    prompts = [row[real == 1].tolist() for row, real in zip(inputs["input_ids"], inputs["attention_mask"], strict=True)]
    written = model.generate(**inputs, max_new_tokens=10, do_sample=False)[:, inputs["input_ids"].shape[1] :].tolist()
    stop = tokenizer.eos_token_id
    expected = [row[: row.index(stop) + 1] if stop in row else row for row in written]

    # Each prompt takes several steps, and the third waits for the pages of the first.
    sizes = {"tokens": 24, "sequences": 3, "length": 64, "pages": 7}
    assert answers_of(serve.from_transformers(model), prompts, 10, stop, **sizes) == expected
    assert "Paris" in tokenizer.decode(expected[0])


def test_answers_do_not_depend_on_the_batch():
    model, prompts = small_model("cpu", torch.float64), random_prompts(40, 1, 17, 3, 30)
    alone = answers_of(model, prompts, 6, tokens=48, sequences=1, length=48, pages=3)
    assert answers_of(model, prompts, 6, tokens=7, sequences=4, length=48, pages=6) == alone
    with pytest.raises(ValueError, match="at most 32"):
        answers_of(model, prompts, 6, tokens=7, sequences=4, length=48, pages=2)


@pytest.mark.gpu
def test_the_graph_writes_what_eager_calls_write():
    model, prompts = small_model("cuda", torch.bfloat16), random_prompts(900, 1, 17, 300, 64, 5, 129, 700, 2, 40)
    sizes = {"tokens": 512, "sequences": 8, "length": 1024, "pages": 128}
    eager = answers_of(model, prompts, 20, **sizes)
    assert answers_of(model, prompts, 20, graph=True, **sizes) == eager

    # Rounding may change a token now and then, and the rest of its answer, so only first tokens are compared.
    exact = model._replace(weights={name: weight.cpu().float() for name, weight in model.weights.items()})
    first = answers_of(exact, prompts, 1, **sizes)
    assert sum(answer[:1] == token for answer, token in zip(eager, first, strict=True)) >= 8


def test_it_runs_without_transformers(monkeypatch, capsys):
    monkeypatch.setitem(sys.modules, "transformers", None)
    monkeypatch.setattr(sys, "argv", [EXAMPLE, "--random", "--requests", "2", "--prompt", "4", "--new-tokens", "2"])
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    runpy.run_path(EXAMPLE, run_name="__main__")
    assert "4 written" in capsys.readouterr().out
