"""Writes the manual's two reference pages from the code.

PYTHONPATH=python python test/python/references.py
"""

import ast
import importlib
import inspect
import textwrap
from pathlib import Path

import attnc
from attnc import _native

DOCS = Path(__file__).resolve().parents[2] / "docs"
WIDTH = 100
NOTE = "<!-- Written by test/python/references.py. Change the code, and run that. -->"

OPTIONS = f"""# Options

{NOTE}

These are the options that [Python](python.md) takes as keywords and
[the `attnc` command](command.md) takes as flags. A Python keyword that is not listed here binds one
of the program's parameters. `None` means the default. On the command line a tensor is a `.npy`
file, and a flag that is true or false takes no value.

A flag marked *compile* belongs to `attnc compile`, and one marked *run* to `run`, `check`, `bench`
and `tune`. An unmarked flag belongs to every command. Each value of an option that *selects a
kernel* is compiled and cached separately; the others can change without compiling anything.

| Keyword | Flag | Value | Meaning |
|---|---|---|---|
"""


def option_row(option):
    keyword, flag, commands = option["keyword"], f"`{option['flag']}`", option["commands"]
    if keyword.startswith("wants."):
        keyword = ""
    if keyword.startswith("lists."):
        field = keyword.removeprefix("lists.")
        keyword = "BlockLists." + ("block_size" if field.startswith("block_") else field)
    if len(commands) < 3:
        flag = f"{flag} (*{', '.join(commands)}*)" if commands else ""
    meaning = option["help"] + " It selects a kernel." * option["selects_kernel"]
    if option["page"]:
        meaning += f" See [{option['page'].partition('.')[0]}]({option['page']})."
    return f"| {keyword and f'`{keyword}`'} | {flag} | {option['values']} | {meaning} |\n"


def options_page():
    return OPTIONS + "".join(map(option_row, _native.OPTIONS))


SIGNATURES = f"""# Python reference

{NOTE}

This page lists every public name with its signature. [Python](python.md) explains how they work
together, and [Options](options.md) lists what `**keywords` and `**defaults` may hold. A parameter
of the type `Any` that stands for a tensor takes a NumPy array or a PyTorch tensor.
"""
MODULES = {
    "attnc": [*attnc.__all__, *attnc._NEED_PYTORCH],
    "attnc.flex": None,
    "attnc.flash": None,
    "attnc.flash.bert_padding": None,
    "attnc.flash3": None,
    "attnc.varlen": None,
    "attnc.distributed": None,
}


def heading_of(function, indent):
    """Its `def`, with a parameter on each line if one line is too short."""
    parts, depth = [""], 0
    for character in ast.unparse(function.args):
        depth += (character in "([") - (character in ")]")
        parts[-1] += character
        if character == "," and depth == 0:
            parts.append("")
    parts = [" = ".join(x.split("=", 1)) if ":" in x else x for x in parts]
    parts = [x.strip(" ,") for x in parts if x]
    start, end = f"{indent}def {function.name}(", f") -> {ast.unparse(function.returns)}"
    if len(line := start + ", ".join(parts) + end) <= WIDTH:
        return line
    return "\n".join([start, *(f"{indent}    {x}," for x in parts), indent + end])


def outline_of(node):
    """A class's public fields and methods, each with its docstring."""
    bases = [ast.unparse(base) for base in node.bases]
    lines, is_public = [f"class {node.name}" + f"({', '.join(bases)})" * bool(bases)], False
    members = [
        x for y in node.body for x in (y.body if getattr(y, "name", "") == "__init__" else [y])
    ]
    for member in members:
        text = None
        if isinstance(member, ast.Expr):
            text = is_public and getattr(member.value, "value", None)
        elif isinstance(member, ast.AnnAssign):
            name = ast.unparse(member.target).removeprefix("self.")
            if is_public := not name.startswith("_"):
                has_default = isinstance(member.value, ast.Constant) and member in node.body
                default = f" = {ast.unparse(member.value)}" if has_default else ""
                lines.append(f"    {name}: {ast.unparse(member.annotation)}{default}")
        elif is_public := isinstance(member, ast.FunctionDef) and (
            member.name == "__call__" or not member.name.startswith("_")
        ):
            lines += ["", *(f"    @{ast.unparse(x)}" for x in member.decorator_list)]
            lines.append(heading_of(member, "    "))
            text, is_public = ast.get_docstring(member), False
        if isinstance(text, str):
            lines.append(textwrap.indent(text, "        # ", lambda _: True))
    return "\n".join(line.rstrip() for line in "\n".join(lines).splitlines())


def entry(module, name):
    value = getattr(module, name)
    if value is attnc.Error:  # which is compiled, and so has no source
        code = f"class Error({value.__base__.__name__})"
    else:
        (node,) = ast.parse(inspect.getsource(value)).body
        code = outline_of(node) if isinstance(node, ast.ClassDef) else heading_of(node, "")
    return f"\n### `{name}`\n\n```python\n{code}\n```\n\n{inspect.cleandoc(value.__doc__)}\n"


def signatures_page():
    page = SIGNATURES
    for title, names in MODULES.items():
        module = importlib.import_module(title)
        names = names or module.__all__
        foreign = [x for x in names if not getattr(module, x).__module__.startswith("attnc")]
        page += f"\n## `{title}`\n\n{inspect.getdoc(module)}\n"
        if foreign:
            page += f"\nThese are PyTorch's own: {', '.join(f'`{x}`' for x in foreign)}.\n"
        page += "".join(entry(module, name) for name in names if name not in foreign)
    return page


PAGES = {"options.md": options_page, "python-reference.md": signatures_page}

if __name__ == "__main__":
    for name, write in PAGES.items():
        (DOCS / name).write_text(write())
