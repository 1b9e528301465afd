"""Describes the public API as JSON, and lists what a later description has broken."""

import ast
import inspect
import io
import re
import runpy
from contextlib import redirect_stdout, suppress
from importlib import import_module
from unittest import mock

import torch

import hyperfuse

_COMMENT_OR_DIRECTIVE = re.compile(r"//.*|^#.*", re.MULTILINE)
_SCOPE = re.compile(r"(?:template <[^>]*> )?(namespace|struct|class|enum class) ([\w:]+)")
# The whole layer's operators, the caches' eager ones, and the library's queries about itself.
_NEVER_EXPORTED = re.compile(
    r"hstu_(layer|layer_backward|paged_layer)(_dynamic)?"
    r"|hstu_(admit|clear_pages|copy_pages|no_backward)"
    r"|built_backends|active_backend|take_last_kernel|verbose_schema|check_errors|query"
)


def parameters(function):
    return [
        [each.name, each.kind.name, None if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def python_signatures(module=hyperfuse):
    """`[name, kind, default]` for each parameter of each public function, class and method."""
    found = {}
    for name in module.__all__:
        path, value = f"{module.__name__}.{name}", getattr(module, name)
        if inspect.ismodule(value):
            found |= python_signatures(import_module(path))
            continue
        found[path] = parameters(value)
        for method, function in inspect.getmembers(value, inspect.isroutine):
            is_ours = (getattr(function, "__module__", None) or "").startswith("hyperfuse")
            if inspect.isclass(value) and is_ours and not method.startswith("_"):
                found[f"{path}.{method}"] = parameters(function)
    return found


def plug_in_signatures(package):
    """The same from the source, for the modules that import a host. A class has no parameters."""
    found = {}
    for name in ("megatron", "rectools", "sglang", "torchtitan", "vllm"):
        (path,) = (
            *package.glob(f"integrations/{name}.py"),
            *package.glob(f"integrations/{name}/__init__.py"),
        )
        nodes = ast.parse(path.read_text(encoding="utf-8")).body
        (public,) = (
            ast.literal_eval(x.value) for x in nodes if ast.unparse(x).startswith("__all__")
        )
        for node in (each for each in nodes if getattr(each, "name", None) in public):
            rows = found[f"{name}.{node.name}"] = []
            if arguments := getattr(node, "args", None):
                defaults = [None] * (
                    len(arguments.args) - len(arguments.defaults)
                ) + arguments.defaults
                for kind, pairs in (
                    ("POSITIONAL_OR_KEYWORD", zip(arguments.args, defaults, strict=True)),
                    ("KEYWORD_ONLY", zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True)),
                ):
                    rows += [
                        [x.arg, kind, default and ast.unparse(default)] for x, default in pairs
                    ]
    return found


def command_line():
    """Each command's flags."""

    def usage(*command):
        with (
            redirect_stdout(io.StringIO()) as text,
            mock.patch("sys.argv", ["hyperfuse", *command, "--help"]),
            suppress(SystemExit),
        ):
            runpy.run_module("hyperfuse", run_name="__main__")
        return text.getvalue()

    commands = re.search(r"{(.*?)}", usage())[1].split(",")
    return {command: sorted({*re.findall(r"--[\w-]+", usage(command))}) for command in commands}


def operator_schemas():
    """Those that an exported program can hold."""
    schemas = {each.name: str(each) for each in torch._C._jit_get_all_schemas()}
    return {name: schemas[name] for name in sorted(schemas) if is_exportable(name)}


def is_exportable(name):
    return name.startswith("hyperfuse::") and not _NEVER_EXPORTED.fullmatch(name.split("::")[1])


def cpp_declarations(texts):
    """The declarations in each namespace, struct and enum, in order and without their bodies."""
    found, scopes, pending, depth = {}, [], "", 0
    for piece in re.split(r"([{};])", _COMMENT_OR_DIRECTIVE.sub("", "\n".join(texts))):
        text = " ".join(pending.split())
        if depth > 0 or piece not in ("{", "}", ";"):
            depth += (piece == "{") - (piece == "}")
            pending += piece
            if piece == "}" and depth == 0 and re.match(r"[^=]*\) [\w ]*{", text):
                found[scopes[-1]].append(text.partition(" {")[0])
                pending = ""
        elif piece == "{" and (scope := _SCOPE.match(text)):
            outer = scopes[-1].split()[-1] + "::" if scopes else ""
            scopes.append(f"{scope[1]} {outer}{scope[2]}")
            found.setdefault(scopes[-1], [])
            pending = ""
        elif piece == "{":
            depth, pending = 1, pending + piece
        else:
            if text:
                found[scopes[-1]] += text.split(", ") if scopes[-1].startswith("enum") else [text]
            if piece == "}":
                scopes.pop()
            pending = ""
    return found


def keeps_signature(old, new):
    """Every call that `old` took means the same to `new`."""
    by_name = {name: (kind, default) for name, kind, default in new}
    for position, (name, kind, default) in enumerate(old):
        new_kind, new_default = by_name.pop(name, (None, None))
        if new_kind != kind or default not in (None, new_default):
            return False
        if kind == "POSITIONAL_OR_KEYWORD" and new[position][0] != name:
            return False
    return all(default is not None or "VAR" in kind for kind, default in by_name.values())


def keeps_schema(old, new):
    old, new = map(torch._C.parse_schema, (old, new))
    return new.is_backward_compatible_with(old)


def keeps_declarations(scope, old, new):
    """Aggregates are initialised by position, so structs and enums may grow only at the end."""
    return {*old} <= {*new} if scope.startswith("namespace") else new[: len(old)] == old
