"""Show each class's fields in the API reference, with their defaults, and their comments as their text."""

import re
from typing import Any

import griffe

_DECLARATIONS = {"field", "Field", "number", "static"}


class Fields(griffe.Extension):
    def on_attribute_instance(self, *, attr: griffe.Attribute, **_: Any) -> None:
        if attr.parent.is_class and attr.annotation and "instance-attribute" in attr.labels:
            attr.docstring = attr.docstring or griffe.Docstring(attr.source.partition("  # ")[2], parent=attr)

    def on_class(self, *, cls: griffe.Class, **_: Any) -> None:
        attributes_section = cls.docstring.value.partition("Attributes:")[2] if cls.docstring else ""
        documented_names = re.findall(r"^    (\w+):", attributes_section, re.MULTILINE)
        for attr in (member for member in cls.members.values() if isinstance(member, griffe.Attribute)):
            if attr.name in documented_names and attr.docstring and not attr.docstring.value:
                attr.docstring = None  # hides the field, which that section already shows
            if isinstance(attr.value, griffe.ExprCall) and attr.value.canonical_name in _DECLARATIONS:
                arguments = {
                    getattr(argument, "name", "default"): argument for argument in attr.value.arguments
                }
                attr.value = getattr(arguments.get("default"), "value", arguments.get("default"))
