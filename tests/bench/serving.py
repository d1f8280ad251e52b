"""The serving suites at a size for the CPU."""


def shrink(suite, monkeypatch):
    """Keep each step's heads, dims and pages, and its first and last two sequences, with far fewer tokens."""

    def small(step):
        kept = step.lengths[:2] + step.lengths[2:][-2:]
        return step._replace(lengths=tuple((min(new, 9), min(new, 9) + (keys - new) % 101) for new, keys in kept))

    monkeypatch.setattr(suite, "STEPS", {group: [*map(small, steps)] for group, steps in suite.STEPS.items()})
