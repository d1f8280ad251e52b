"""The helpers that benchmark scripts import. xFormers' own scripts are not offered."""

from ..._registry import refuse_others

__getattr__ = refuse_others(__name__)
