"""What the tests ask of compiled GPU code, whichever compiler made it."""

import re

from csrc import build

INSTALL = "a compiler is missing: run scripts/install_gpu_tools.sh"
ROW_OPS = ("logprob", "norm", "rotary", "gated")  # each with a source of that name


def kernel_names():
    text = "".join(x.read_text() for x in build.SOURCES.glob("gpu/*"))
    names = re.findall(r"__global__[^{]*?(\w+)\([^()]*\) \{", text)
    assert len(names) == text.count("__global__") > 0
    return set(names)


def assert_every_kernel_is_among(symbols):
    mangled = " ".join(symbols)
    assert [x for x in kernel_names() if f"{len(x)}{x}" not in mangled] == []


def assert_row_kernels_use(instruction, listing, heading):
    """`heading` matches where a function starts in the assembly, and captures its symbol."""
    parts = re.split(heading, listing)[1:]
    functions = dict(zip(parts[::2], parts[1::2], strict=True))
    for kernel in (f"{op}_{way}" for op in ROW_OPS for way in ("forward", "backward")):
        uses = {x: bool(re.search(instruction, functions[x])) for x in functions if kernel in x}
        assert set(uses.values()) == {True}, uses
