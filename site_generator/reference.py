"""Render the API reference and the configuration reference as Markdown, from the package's source.

A parameter or field is described by the comment that ends its line. A docstring may end with Google-style sections,
such as `Returns:` and `Raises:`.
"""

import ast
import dataclasses
import inspect
import io
import pkgutil
import re
import textwrap
import tokenize
from collections.abc import Iterable, Sequence
from functools import cached_property
from importlib import import_module
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, NamedTuple, Union, get_args, get_origin, get_type_hints

import vgosl
import vgosl.methods
from vgosl.config import FIELDS, Config
from vgosl.experiments.store import Run
from vgosl.methods.registry import configure
from vgosl.reporting.sweeps import SweepResult
from vgosl.reporting.tables import Table
from vgosl.retrieval.metrics import Scores

API_SECTIONS = {
    "Data and training": ["load_dataset", "train", "Run", "runs", "table", "Table", "run_sweep", "SweepResult"],
    "Models": ["load_model", "save_model", "create_model", "wrap_model", "export_onnx", "Method"],
    "Search and verification": ["Gallery", "calibrate", "compare"],
    "Video and tracking": ["extract_crops", "cluster_tracklets", "TrackerAdapter"],
    "Evaluation and analysis": ["score", "evaluate", "Scores", "explain", "explore", "audit"],
}
# Classes that public calls return, but that are not in `vgosl`
RESULT_CLASSES = {"Run": Run, "Scores": Scores, "SweepResult": SweepResult, "Table": Table}
BOUND_SYMBOLS = {"gt": ">", "ge": "≥", "lt": "<", "le": "≤"}


class Parameter(NamedTuple):
    "A function's parameter or a class's field, as source text."

    name: str
    annotation: str
    default: str
    description: str


def parse_definition(definition: Any) -> tuple[Any, dict[int, str]]:
    "Return the AST node of the function or class `definition`, and its comments by line number."
    source = textwrap.dedent(inspect.getsource(definition))
    tokens = tokenize.generate_tokens(io.StringIO(source).readline)
    comments = {token.start[0]: token.string for token in tokens if token.type == tokenize.COMMENT}
    return ast.parse(source).body[0], comments


def make_parameter(name: str, node: Any, default: Any, comments: dict[int, str]) -> Parameter:
    "Describe `name`, declared by `node` with `default`, with the `comments` on its lines other than lint directives."
    text = " ".join(comments.get(line, "") for line in range(node.lineno, (default or node).end_lineno + 1))
    description = re.sub(r"# (noqa|type): [^#]*", "", text).strip("# ")
    annotation = ast.unparse(node.annotation).strip("'") if node.annotation else ""
    return Parameter(name, annotation, ast.unparse(default) if default else "", description)


def read_parameters(function: Any) -> list[Parameter]:
    "Return the parameters of `function`, without `self` or `cls`. The keyword-only marker is a parameter named `*`."
    node, comments = parse_definition(function)
    arguments = node.args
    positional = arguments.posonlyargs + arguments.args
    defaults = [None] * (len(positional) - len(arguments.defaults)) + arguments.defaults
    parameters = [
        make_parameter(argument.arg, argument, default, comments)
        for argument, default in zip(positional, defaults, strict=True)
        if argument.arg not in ("self", "cls")
    ]
    if arguments.vararg:
        parameters.append(make_parameter(f"*{arguments.vararg.arg}", arguments.vararg, None, comments))
    elif arguments.kwonlyargs:
        parameters.append(Parameter("*", "", "", ""))
    for argument, default in zip(arguments.kwonlyargs, arguments.kw_defaults, strict=True):
        parameters.append(make_parameter(argument.arg, argument, default, comments))
    if arguments.kwarg:
        parameters.append(make_parameter(f"**{arguments.kwarg.arg}", arguments.kwarg, None, comments))
    return parameters


def read_fields(cls: type) -> list[Parameter]:
    "Return the public annotated attributes in the body of `cls`. A redeclared field inherits its description."
    node, comments = parse_definition(cls)
    statements = [statement for statement in node.body if isinstance(statement, ast.AnnAssign)]
    fields = [make_parameter(ast.unparse(each.target), each, each.value, comments) for each in statements]
    bases = [base for base in cls.__mro__[:0:-1] if dataclasses.is_dataclass(base)]
    inherited = {field.name: field.description for base in bases for field in read_fields(base)}
    return [
        field._replace(description=field.description or inherited.get(field.name, ""))
        for field in fields
        if not field.name.startswith("_")
    ]


def get_public_objects() -> dict[str, Any]:
    "Return the functions and classes of the API reference, by name."
    return {name: getattr(vgosl, name) for name in vgosl.__all__} | RESULT_CLASSES


def get_public_members(cls: type) -> dict[str, Any]:
    "Return the public methods and properties that `cls` defines or inherits from this package, by name."
    members: dict[str, Any] = {}
    for base in cls.__mro__:
        for name, member in vars(base).items() if base.__module__.startswith("vgosl.") else ():
            member = getattr(member, "__func__", member)  # unwraps classmethod and staticmethod
            is_routine = inspect.isfunction(member) or isinstance(member, property | cached_property)
            if is_routine and not name.startswith("_"):
                members.setdefault(name, member)
    return members


def get_public_functions() -> dict[str, Any]:
    "Return every function, constructor and method of the API reference, by qualified name."
    functions = {}
    for name, public_object in get_public_objects().items():
        if not inspect.isclass(public_object):
            functions[name] = public_object
            continue
        if name not in RESULT_CLASSES:
            functions[name] = vars(public_object)["__init__"]
        members = get_public_members(public_object)
        functions |= {f"{name}.{key}": member for key, member in members.items() if inspect.isfunction(member)}
    return functions


def find_built_in_methods() -> list[type[vgosl.Method]]:
    "Return the `Method` subclasses in `vgosl.methods` that set their own `name`."
    modules = [
        import_module(f"vgosl.methods.{each.name}") for each in pkgutil.iter_modules(vgosl.methods.__path__)
    ]
    return [
        cls
        for module in modules
        for cls in vars(module).values()
        if inspect.isclass(cls) and issubclass(cls, vgosl.Method) and cls.__module__ == module.__name__
        if getattr(cls, "name", cls.__name__) != cls.__name__
    ]


def get_option_classes(method: type) -> list[type]:
    "Return the dataclasses that declare the options of `method`, base classes first."
    declared = [vars(base)["Options"] for base in reversed(method.__mro__) if "Options" in vars(base)]
    classes: list[Any] = [
        cls for options in declared for cls in reversed(options.__mro__) if dataclasses.is_dataclass(cls)
    ]
    return list(dict.fromkeys(classes))


def read_config_fields() -> list[Parameter]:
    "Return the fields of `Config` that a caller can override."
    return [field for field in read_fields(Config) if field.name in FIELDS]


def find_undocumented_names() -> list[str]:
    "Return the qualified name of each public call, parameter, config field and method option without a description."
    parameters = {name: read_parameters(function) for name, function in get_public_functions().items()}
    parameters["Config"] = read_config_fields()
    parameters |= {name: read_fields(cls) for name, cls in RESULT_CLASSES.items()}
    for method in find_built_in_methods():
        parameters |= {cls.__name__: read_fields(cls) for cls in get_option_classes(method)}
    names = [
        f"{owner}({each.name})"
        for owner, items in parameters.items()
        for each in items
        if each.name != "*" and not each.description
    ]
    for name, public_object in get_public_objects().items():
        members = get_public_members(public_object) if inspect.isclass(public_object) else {}
        names += [] if public_object.__doc__ else [name]
        names += [f"{name}.{key}" for key in members if not inspect.getdoc(getattr(public_object, key))]
    return names


def escape_text(text: str) -> str:
    "Escape Markdown punctuation in `text`, except in code spans."
    return re.sub(r"(`[^`]*`)|([\\|<>*\[\]$@~^])", lambda match: match[1] or f"\\{match[2]}", text)


def format_code(text: str) -> str:
    "Return `text` as a code span, unless it is empty."
    return text and f"`{text}`"


def format_table(header: Sequence[str], rows: Iterable[Sequence[str]]) -> str:
    "Return a pipe table with `header` and `rows`, or an empty string if there are no rows."
    lines = [f"| {' | '.join(row)} |" for row in (header, ["---"] * len(header), *rows)]
    return "\n".join(lines) if lines[2:] else ""


def format_parameter_table(title: str, parameters: Iterable[Parameter]) -> str:
    "Return a table of `parameters`, whose first column has the heading `title`."
    rows = [
        (*map(format_code, each[:3]), escape_text(each.description)) for each in parameters if each.name != "*"
    ]
    return format_table((title, "Type", "Default", "Description"), rows)


def format_docstring(docstring: str | None) -> tuple[str, str]:
    "Return the Markdown of the prose in `docstring`, and of its Google-style sections."
    prose, *parts = re.split(r"^([A-Z]\w+(?: \w+)?):$", docstring or "", flags=re.M)
    sections = []
    for title, body in zip(parts[::2], parts[1::2], strict=True):
        body = textwrap.dedent(body).strip()
        if title.startswith("Example"):
            body = f"\n\n```python\n{body}\n```"
        elif title in ("Raises", "Attributes", "Keyword Args"):
            body = "\n\n" + re.sub(r"^([\w.]+):", r"- `\1`:", escape_text(body), flags=re.M)
        else:
            body = " " + " ".join(escape_text(body).split())
        sections.append(f"**{title}:**{body}")
    return escape_text(prose), "\n\n".join(sections)


def format_type(hint: Any) -> str:
    "Return the type `hint` with its aliases expanded and its pydantic bounds as text, such as `int ≥ 2`."
    origin, arguments = get_origin(hint), get_args(hint)
    if origin is Annotated:
        constraints = [each for item in arguments[1:] for each in getattr(item, "metadata", [item])]
        bounds = {
            key: getattr(each, key) for each in constraints for key in BOUND_SYMBOLS if hasattr(each, key)
        }
        if "gt" in bounds:
            bounds.pop("ge", None)
        limits = " and ".join(f"{BOUND_SYMBOLS[key]} {bound:g}" for key, bound in bounds.items())
        return f"{format_type(arguments[0])} {limits}".strip()
    if origin in (Union, UnionType, Literal):
        return " | ".join(map(repr if origin is Literal else format_type, arguments))
    if origin:  # the bounds of a container's items are omitted
        item_types = [get_args(each)[0] if get_origin(each) is Annotated else each for each in arguments]
        return f"{origin.__name__}[{', '.join(map(format_type, item_types))}]"
    return {NoneType: "None", ...: "..."}.get(hint) or hint.__name__


def render_call(name: str, function: Any, docstring: str | None) -> list[str]:
    "Return the signature, parameter table and `docstring` of `function`, which is called as `name`."
    parameters = read_parameters(function)
    arguments = ", ".join(f"{each.name}={each.default}" if each.default else each.name for each in parameters)
    returns = parse_definition(function)[0].returns
    result = f" -> {ast.unparse(returns).strip("'")}" if returns and function.__name__ != "__init__" else ""
    signature = textwrap.fill(f"{name}({arguments}){result}", 112, subsequent_indent="    ")
    prose, sections = format_docstring(docstring)
    return [f"```python\n{signature}\n```", prose, format_parameter_table("Parameter", parameters), sections]


def render_class(name: str, cls: type) -> list[str]:
    "Return the constructor, attributes and methods of `cls`, which is documented as `name`."
    if name in RESULT_CLASSES:
        blocks = list(format_docstring(inspect.getdoc(cls)))
    else:
        constructor = vars(cls)["__init__"]
        docstring = "\n\n".join(inspect.cleandoc(each.__doc__ or "") for each in (cls, constructor))
        blocks = render_call(f"vgosl.{name}", constructor, docstring)
    attributes, method_blocks = read_fields(cls), []
    for key, member in get_public_members(cls).items():
        docstring = inspect.getdoc(getattr(cls, key)) or ""
        if inspect.isfunction(member):
            method_blocks += [f"#### `{name}.{key}` {{#{name}.{key}}}", *render_call(key, member, docstring)]
        else:
            returns = parse_definition(member.fget if isinstance(member, property) else member.func)[0].returns
            attributes.append(Parameter(key, ast.unparse(returns).strip("'"), "", " ".join(docstring.split())))
    rows = [(*map(format_code, each[:2]), escape_text(each.description)) for each in attributes]
    return [*blocks, format_table(("Attribute", "Type", "Description"), rows), *method_blocks]


def render_api_reference() -> str:
    "Return the Markdown of the API reference."
    public_objects = get_public_objects()
    rows = [
        (title, ", ".join(f"[`{name}`](#{name})" for name in names)) for title, names in API_SECTIONS.items()
    ]
    blocks = [
        format_table(("Topic", "Names"), rows),
        "The calls that train or create a model also accept the [config fields and method options](configuration.qmd).",
    ]
    for title, names in API_SECTIONS.items():
        blocks.append(f"## {title}")
        for name in names:
            public_object = public_objects[name]
            blocks.append(f"### `{name}` {{#{name}}}")
            if inspect.isclass(public_object):
                blocks += render_class(name, public_object)
            else:
                blocks += render_call(f"vgosl.{name}", public_object, inspect.getdoc(public_object))
            module_path = public_object.__module__.removeprefix("vgosl.").replace(".", "/")
            blocks.append(f"[Source and examples of `{name}`]({module_path}.ipynb)")
    return "\n\n".join(filter(None, blocks))


def render_field_table(title: str, cls: type, fields: Iterable[Parameter]) -> str:
    "Return a table of the `fields` of `cls`, with their types expanded, under the column heading `title`."
    hints = get_type_hints(cls, include_extras=True)
    return format_parameter_table(
        title, [each._replace(annotation=format_type(hints[each.name])) for each in fields]
    )


def render_configuration_reference() -> str:
    "Return the Markdown of the tables of config fields, profiles and method options."
    configs = [configure("vgosl", profile=profile) for profile in ("demo", "cpu", "paper", "released")]
    values = {
        name: [f"`{getattr(config, name)!r}`" for config in configs] for name in FIELDS if name != "profile"
    }
    methods = find_built_in_methods()
    option_classes = {method: get_option_classes(method) for method in methods}
    method_rows = [
        (
            f"`{method.name}`",
            escape_text(" ".join((inspect.getdoc(method) or "").partition("\n\n")[0].split())),
            ", ".join(f"[{cls.__name__}](#{cls.__name__})" for cls in option_classes[method]),
        )
        for method in methods
    ]
    blocks = [
        "Each field and option is a keyword of [`vgosl.train`](reference.qmd#train). "
        "The [profile and the method's recipe](profiles.ipynb) override the default, and a keyword overrides both. "
        "Without a keyword, `profile` and `device` come from [settings.ini](settings.ipynb).",
        "## Config fields",
        render_field_table("Field", Config, read_config_fields()),
        "## Values by profile",
        "These are the fields whose values for the method `vgosl` depend on the profile.",
        format_table(
            ("Field", *(f"`{config.profile}`" for config in configs)),
            [(f"`{name}`", *cells) for name, cells in values.items() if len(set(cells)) > 1],
        ),
        "## Methods",
        format_table(("Method", "Description", "Options"), method_rows),
    ]
    for cls in dict.fromkeys(cls for classes in option_classes.values() for cls in classes):
        names = ", ".join(f"`{method.name}`" for method in methods if cls in option_classes[method])
        blocks += [f"### {cls.__name__} {{#{cls.__name__}}}", f"Accepted by {names}."]
        blocks.append(render_field_table("Option", cls, read_fields(cls)))
    return "\n\n".join(blocks)
