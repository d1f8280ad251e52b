"""Documents packed into a row by `position_ids` that restart must not see each other."""

import pytest
import torch

transformers = pytest.importorskip("transformers")

from .models import DEVICE, LENGTH, error, packed_positions, padding, small, tokens, with_eager_attention  # noqa: E402

ROWS = [[10, 1, 13], [24], [3, 21]]


def one_by_one(model, ids, rows, first=0):
    eager = with_eager_attention(model)

    def alone(document):
        return eager(document[None], position_ids=packed_positions([len(document)]) + first).last_hidden_state[0]

    return torch.stack([torch.cat([alone(d) for d in row.split(sizes)]) for row, sizes in zip(ids, rows, strict=True)])


@pytest.mark.parametrize("batch", [1, 3])
@pytest.mark.parametrize("way", ["default", "mask of ones", "no cache, mask of ones", "static cache", "from 2"])
@pytest.mark.parametrize("kind", ["llama", "gemma2"])
def test_each_document_gets_what_it_gets_alone(kind, way, batch, no_square_mask):
    model, ids, first = small(kind), tokens(batch), 2 * (way == "from 2")
    options = {
        "attention_mask": torch.ones_like(ids) if "ones" in way else None,
        "past_key_values": transformers.StaticCache(model.config, 40) if "static" in way else None,
        "use_cache": False if "no cache" in way else None,
    }
    with torch.no_grad():
        packed = model(ids, position_ids=packed_positions(*ROWS[:batch]) + first, **options).last_hidden_state
        assert error(packed, one_by_one(model, ids, ROWS[:batch], first)) < 2e-5


def test_no_gradient_crosses_a_boundary():
    model, embeddings = small("llama").train(), torch.randn(1, LENGTH, 64, device=DEVICE, requires_grad=True)
    model.gradient_checkpointing_enable()
    ones = torch.ones(1, LENGTH, device=DEVICE)
    states = model(inputs_embeds=embeddings, position_ids=packed_positions([10, 14]), attention_mask=ones)[0]
    states[0, 10:].sin().sum().backward()
    assert not embeddings.grad[0, :10].any() and embeddings.grad[0, 10:].all()


def test_the_layers_share_one_search(calls):
    small("llama")(tokens(1), position_ids=packed_positions([10, 14]))
    first, second = (options["sequences"].cu_seqlens_q for options in calls)
    assert first is second and first.tolist() == [0, 10, 24]


@pytest.mark.parametrize("why", ["a gap", "left padding", "a mask of the caller's own"])
def test_other_irregular_positions_do_not_pack(why):
    model, mask, positions = small("llama"), None, packed_positions([10, 14])
    if why == "a gap":
        positions = torch.arange(LENGTH, device=DEVICE)[None].square()
    elif why == "left padding":
        mask = padding("left")
        positions = (mask.cumsum(1) - 1).clamp(min=0)
    else:
        mask = torch.zeros(3, 1, LENGTH, LENGTH, device=DEVICE)
    inputs = {"input_ids": tokens(), "attention_mask": mask, "position_ids": positions}
    ours, eager = (m(**inputs).last_hidden_state[:, 10:] for m in (model, with_eager_attention(model)))
    assert error(ours, eager) < 2e-5


def test_a_compiled_model_with_a_cache_refuses_what_it_cannot_separate():
    torch.compiler.reset()
    model, ids = small("llama", num_hidden_layers=1).cpu(), tokens(1).cpu()  # on a GPU it would be a device assertion
    compiled = torch.compile(model, fullgraph=True, backend="aot_eager")
    with torch.no_grad():
        assert error(compiled(ids, position_ids=packed_positions([24]).cpu())[0], model(ids)[0]) < 2e-5
        with pytest.raises(RuntimeError, match="position_ids restart"):
            compiled(ids, position_ids=packed_positions([10, 14]).cpu())
