"""Tokenizers and chat templates with the structure of each supported family's."""

import itertools
import string

from tokenizers import AddedToken, Regex, Tokenizer, decoders, models, normalizers, pre_tokenizers, processors
from transformers import PreTrainedTokenizerFast

VOCAB_SIZE = 512
WORDS = ["Yes", "no", "the", "tide", "user", "assistant"]

_SPLIT_SYSTEM = (
    "{% set has_system = messages[0].role == 'system' %}"
    "{% set turns = messages[1:] if has_system else messages %}"
)
_REQUIRE_ALTERNATION = (
    "{% if (m.role == 'user') != (loop.index0 is even) %}"
    "{{ raise_exception('roles must alternate') }}{% endif %}"
)
_CHATML_TOOLS = (
    "{% for call in m.tool_calls or [] %}<tool_call>{{ call.function | tojson }}</tool_call>{% endfor %}"
)

TEMPLATES = {
    # The system prompt is in the first user turn, content is trimmed, and a reply has a space on each side.
    "llama2": _SPLIT_SYSTEM + "{% for m in turns %}" + _REQUIRE_ALTERNATION + "{% if m.role == 'user' %}"
    "{% set system = '<<SYS>>\n' + messages[0].content + '\n<</SYS>>\n\n' "
    "if has_system and loop.first else '' %}"
    "{{ '<s>[INST] ' + (system + m.content) | trim + ' [/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + ' </s>' }}{% endif %}{% endfor %}",
    # The system prompt moves to the last user turn.
    "mistral": _SPLIT_SYSTEM + "<s>{% for m in turns %}" + _REQUIRE_ALTERNATION + "{% if m.role == 'user' %}"
    "{{ '[INST] ' + (messages[0].content + '\n\n' if has_system and loop.last "
    "else '') + m.content + '[/INST]' }}"
    "{% else %}{{ ' ' + m.content | trim + '</s>' }}{% endif %}{% endfor %}",
    # The markers absorb the newline, and a finished conversation ends with an extra EOS.
    "phi3": "{% for m in messages %}{{ '<|' + m.role + '|>\n' + m.content + '<|end|>\n' }}{% endfor %}"
    "{{ '<|assistant|>\n' if add_generation_prompt else '</s>' }}",
    # It always has a system turn, with the date. A tool call replaces the content, and a result is JSON.
    "llama3": _SPLIT_SYSTEM + "{% if date_string is not defined %}"
    "{% set date_string = strftime_now('%d %b %Y') if strftime_now is defined else 'none' %}{% endif %}"
    "{{ '<s><|start|>system<|stop|>\n\nToday: ' + date_string + '\n\n' }}{{ tools | tojson if tools }}"
    "{{ messages[0].content | trim if has_system }}<|end|>{% for m in turns %}"
    "{{ '<|start|>' + m.role + '<|stop|>\n\n' }}{% "
    "if 'tool_calls' in m %}{{ m.tool_calls[0].function | tojson }}"
    "{% else %}{{ m.content | tojson if m.role == 'tool' "
    "else m.content | trim }}{% endif %}<|end|>{% endfor %}"
    "{{ '<|start|>assistant<|stop|>\n\n' if add_generation_prompt }}",
    # It has a default system prompt. Consecutive tool results share a user turn.
    "qwen2": "{{ '<|start|>system\nBe kind.<|end|>\n' "
    "if messages[0].role != 'system' }}{% for m in messages %}"
    "{% if m.role == 'tool' %}{{ '<|start|>user' if loop.previtem.role != 'tool' }}"
    "{{ '\n<result>\n' + m.content + '\n</result>' }}{{ '<|end|>\n' "
    "if loop.last or loop.nextitem.role != 'tool' }}"
    "{% else %}{{ '<|start|>' + m.role + '\n' + m.content }}" + _CHATML_TOOLS + "{{ '<|end|>\n' }}{% endif %}"
    "{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}",
    # Only the last reply shows its empty thought.
    "qwen3": "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% "
    "if m.role == 'assistant' and loop.last %}"
    "{{ '<think>\n\n</think>\n\n' + m.content.lstrip('\n') }}{% else %}{{ m.content }}{% endif %}"
    "{{ '<|end|>\n' }}{% endfor %}{% if add_generation_prompt %}{{ '<|start|>assistant\n' }}"
    "{{ '<think>\n\n</think>\n\n' if enable_thinking is false }}{% endif %}",
    # Content is a string or a list of parts, and there is no default system prompt.
    "qwen3_vl": "{% for m in messages %}{{ '<|start|>' + m.role + '\n' }}{% if m.content is string %}"
    "{{ m.content }}{% else %}{% for part in m.content %}{{ part.text }}{% endfor %}{% endif %}"
    "{{ '<|end|>\n' }}{% endfor %}{{ '<|start|>assistant\n' if add_generation_prompt }}",
    # It rejects a system prompt, and renames the assistant.
    "gemma": "<s>{% for m in messages %}" + _REQUIRE_ALTERNATION + "{{ '<|start|>' + "
    "('model' if m.role == 'assistant' else m.role) + '\n' + m.content | trim + '<|end|>\n' }}{% endfor %}"
    "{{ '<|start|>model\n' if add_generation_prompt }}",
    # The generation prompt lacks the space before a reply, and nothing is trimmed.
    "smolvlm": "<s>{% for m in messages %}{{ m.role | capitalize + ': ' "
    "+ m.content + '<|end|>\n' }}{% endfor %}"
    "{{ 'Assistant:' if add_generation_prompt }}",
}

# Only the generation prompt has the empty thought, and thinking adds a marker to the system turn.
GEMMA4_TEMPLATE = (
    _SPLIT_SYSTEM + "<s>{% if enable_thinking or has_system %}{{ '<|start|>system\n' }}"
    "{{ '<|stop|>' if enable_thinking }}{{ messages[0].content | trim if has_system }}{{ '<|end|>\n' }}"
    "{% endif %}{% for m in turns %}{{ '<|start|>' + ('model' if m.role == 'assistant' else m.role) }}"
    "{{ '\n' + m.content | trim + '<|end|>\n' }}{% endfor %}{% if add_generation_prompt %}"
    "{{ '<|start|>model\n' }}{{ '<think>thought\n</think>' if not enable_thinking }}{% endif %}"
)

# The pattern of Llama 3 and Qwen, in which punctuation merges with the newlines after it.
_BYTE_LEVEL_PATTERN = r"[^\r\n\p{L}\p{N}]?\p{L}+|\p{N}| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"


def build_family_tokenizer(family, append_eos=False):
    is_sentencepiece = family in ("llama2", "mistral", "phi3", "gemma")
    backend = _build_sentencepiece(family) if is_sentencepiece else _build_byte_level()
    markers = ["<|start|>", "<|stop|>", "<|end|>", "<|system|>", "<|user|>", "<|assistant|>"]
    markers += ["[INST]", "[/INST]"] * (family == "mistral")
    backend.add_special_tokens(
        [AddedToken(marker, normalized=False, rstrip=family == "phi3") for marker in markers]
    )
    backend.add_tokens(
        [AddedToken(tag, normalized=False) for tag in ("<think>", "</think>", "<tool_call>", "<b>")]
    )
    backend.post_processor = processors.TemplateProcessing(
        single="<s> $A </s>" if append_eos else "<s> $A", special_tokens=[("<s>", 1), ("</s>", 2)]
    )
    return PreTrainedTokenizerFast(
        tokenizer_object=backend, bos_token="<s>", eos_token="</s>", chat_template=TEMPLATES[family]
    )


def _build_bpe(alphabet, words, extra_merges=(), **options):
    vocabulary, merges = ["<unk>", "<s>", "</s>", *alphabet], []
    for word in words:
        for left, merged in itertools.pairwise(itertools.accumulate(word)):
            if merged not in vocabulary:
                vocabulary.append(merged)
                merges.append((left, merged[-1]))
    vocabulary += map("".join, extra_merges)
    merges += extra_merges
    return Tokenizer(models.BPE({token: index for index, token in enumerate(vocabulary)}, merges, **options))


def _build_sentencepiece(family):
    alphabet = [*(f"<0x{byte:02X}>" for byte in range(256)), "▁", *string.printable[:94]]
    backend = _build_bpe(alphabet, [*(f"▁{word}" for word in WORDS), *WORDS, "▁▁", "▁["], byte_fallback=True)
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse()]
    if family == "mistral":  # a space is prepended only to the start of the text
        backend.pre_tokenizer = pre_tokenizers.Metaspace(prepend_scheme="first", split=False)
    else:  # and here also after each special token
        backend.normalizer = normalizers.Sequence(
            [normalizers.Prepend("▁")] * (family != "gemma") + [normalizers.Replace(" ", "▁")]
        )
    backend.decoder = decoders.Sequence(steps + [decoders.Strip(" ", 1, 0)] * (family != "gemma"))
    return backend


def _build_byte_level():
    words = [*(f"Ġ{word}" for word in WORDS), *WORDS, "ĊĊ", "ĠĠ", ".ĊĊ", "ĠĊ", "!Ċ"]
    # "?" and "!" are two tokens, but one if a newline follows.
    backend = _build_bpe(sorted(pre_tokenizers.ByteLevel.alphabet()), words, [("?", "!Ċ")])
    backend.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(_BYTE_LEVEL_PATTERN), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    backend.decoder = decoders.ByteLevel()
    return backend
