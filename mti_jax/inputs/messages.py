"""Normalize chat messages from the formats of chat APIs and data sets."""

import json
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any, NamedTuple

from mti_models.errors import MTIError

ROLES = ("system", "user", "assistant", "tool")
IMAGE = "image"  # the type of an image part, and the name of each image's span

_ROLE_SYNONYMS = {
    "developer": "system",
    "human": "user",
    **dict.fromkeys(("gpt", "chatgpt", "model"), "assistant"),
    **dict.fromkeys(("function", "observation", "ipython"), "tool"),
}
_KEY_SYNONYMS = {"from": "role", "value": "content"}  # ShareGPT's
_MESSAGE_LIST_KEYS = ("messages", "conversations")
_TEXT_PART_TYPES = ("text", "input_text", "output_text")

Message = dict[str, Any]


class ChatRequest(NamedTuple):
    """Normalized messages. A message's content is a string or, if it has images, a list of parts."""

    messages: list[Message]
    tools: Any = None


def is_chat_request(value: object) -> bool:
    """Return whether `value` is a mapping that contains a list of messages."""
    return isinstance(value, Mapping) and any(key in value for key in _MESSAGE_LIST_KEYS)


def normalize_role(role: Any) -> Any:
    """Return the standard name of `role`. An unknown role is only lowercased."""
    if not isinstance(role, str):
        return role
    name = role.strip().lower()
    return _ROLE_SYNONYMS.get(name, name)


def normalize_chat(chat: Mapping[str, Any] | Sequence[Any], input_name: str) -> ChatRequest:
    """Normalize a list of messages, or a mapping with one and an optional `system` and `tools`."""
    request = chat if isinstance(chat, Mapping) else {"messages": chat}
    items: Any = next((request[key] for key in _MESSAGE_LIST_KEYS if request.get(key) is not None), None)
    if not _is_list(items) or not len(items):
        raise MTIError(f"{input_name} has no messages; give a list with at least one")
    messages = [
        _normalize_message(item, f"message {index} of {input_name}") for index, item in enumerate(items)
    ]
    if _is_list(system := request.get("system")) or isinstance(system, str):
        content = _normalize_content(system, f"the system prompt of {input_name}")
        system_message = {"role": "system", "content": content}
        if content and messages[0] != system_message:
            if messages[0]["role"] == "system":
                raise MTIError(f'{input_name} has both "system" and a different system message; keep one')
            messages.insert(0, system_message)
    tools = _parse_json(request.get("tools"))
    return ChatRequest(messages, list(tools) if _is_list(tools) and len(tools) else None)


def _normalize_message(item: Any, message_name: str) -> Message:
    fields = item.items() if isinstance(item, Mapping) else ()
    message: Message = {_KEY_SYNONYMS.get(key) or key: value for key, value in fields if value is not None}
    tool_calls = [_normalize_tool_call(call) for call in message.pop("tool_calls", ())]
    if not isinstance(message.get("role"), str) or not (tool_calls or "content" in message):
        raise MTIError(f'{message_name} needs a "role" and a "content"')
    role, content = normalize_role(message["role"]), message.get("content", "")
    if role != "tool" or not isinstance(content, Mapping):  # templates serialize a tool's structured result
        content = _normalize_content(content, message_name)
    return message | {"role": role, "content": content} | ({"tool_calls": tool_calls} if tool_calls else {})


def _normalize_tool_call(call: Any) -> Any:
    """Parse arguments that chat APIs store as a JSON string: templates expect a mapping."""
    function = call.get("function") if isinstance(call, Mapping) else None
    if not isinstance(function, Mapping) or "arguments" not in function:
        return call
    return {**call, "function": {**function, "arguments": _parse_json(function["arguments"])}}


def _normalize_content(content: Any, message_name: str) -> str | list[dict[str, str]]:
    """Join adjacent text parts."""
    if isinstance(content, str):
        return content
    if not _is_list(content):
        raise MTIError(f"{message_name} has the content {content!r:.60}; use a string or a list of parts")
    parts: list[dict[str, str]] = []
    for part in content:
        fields = part if isinstance(part, Mapping) else {"text": part}
        part_type = fields.get("type", "text")
        if part_type == IMAGE:
            parts.append({"type": IMAGE})
        elif part_type not in _TEXT_PART_TYPES or not isinstance(fields.get("text"), str):
            raise MTIError(
                f"{message_name} has a part of type {part_type!r} without text; "
                "use 'text', or 'image' with images="
            )
        elif parts and parts[-1]["type"] == "text":
            parts[-1]["text"] += fields["text"]
        else:
            parts.append({"type": "text", "text": fields["text"]})
    if any(part["type"] == IMAGE for part in parts):
        return parts
    return parts[0]["text"] if parts else ""


def _parse_json(value: Any) -> Any:
    with suppress(TypeError, ValueError):
        return json.loads(value)
    return value


def _is_list(value: Any) -> bool:
    """A table's cell holds a list as a NumPy array."""
    return isinstance(value, list | tuple) or getattr(value, "ndim", 0) == 1
