"""Lets a peer use oneDNN for its fp32 products, as Maskwright does. No setting of the Trainer does that."""

import argparse
from contextlib import ExitStack

_until_exit = ExitStack()


def add_flag(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--onednn", action="store_true", help="give the Trainer our choice of matrix library too")


def choose(onednn: bool) -> dict[str, str]:
    """Switch this process over, and return the model's options: under oneDNN, fused attention is slow on short rows."""
    from maskwright.runtime import matmul

    if onednn:
        _until_exit.enter_context(matmul.fastest_exact_products())
    return {"attn_implementation": "eager"} if matmul.uses_onednn() else {}
