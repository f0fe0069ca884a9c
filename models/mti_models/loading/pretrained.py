"""Read a checkpoint's config and tokenizer through transformers."""

import logging
from typing import Any

from mti_models.errors import MTIError, get_first_line
from mti_models.loading.checkpoint_files import SENTENCEPIECE_FILES, TOKENIZER_FILES, CheckpointFiles


def load_pretrained(class_name: str, files: CheckpointFiles, **options: Any) -> Any:
    """Call `from_pretrained` of the transformers class `class_name`, without running checkpoint code."""
    logger = logging.getLogger("transformers")
    logger.addFilter(_filter_pytorch_warning)
    try:
        import transformers  # slow to import, and not needed to reject an unsupported model
    finally:
        logger.removeFilter(_filter_pytorch_warning)
    try:
        pretrained_class = getattr(transformers, class_name)
        return pretrained_class.from_pretrained(files.directory, trust_remote_code=False, **options)
    except Exception as error:  # transformers and tokenizers raise many types, plain Exception among them
        raise MTIError(
            f"transformers' {class_name} can't read {files.name}: {get_first_line(error)}"
        ) from error


def _filter_pytorch_warning(record: logging.LogRecord) -> bool:
    """Drop transformers' warning that models are unavailable without PyTorch, which doesn't apply here."""
    return not str(record.msg).startswith("PyTorch was not found")


def load_tokenizer(files: CheckpointFiles) -> Any:
    """Return the checkpoint's tokenizer with its chat template, or None if it has no tokenizer."""
    filenames = list(filter(files.has_file, TOKENIZER_FILES))
    if not filenames:
        return None
    if set(filenames) <= set(SENTENCEPIECE_FILES):
        tokenizer = _load_sentencepiece_tokenizer(files, filenames[0])
    else:
        tokenizer = load_pretrained("AutoTokenizer", files)
    if files.has_file("chat_template.json") and not files.has_file("chat_template.jinja"):
        tokenizer.chat_template = files.read_json("chat_template.json").get("chat_template")
    return tokenizer


def _load_sentencepiece_tokenizer(files: CheckpointFiles, filename: str) -> Any:
    import sentencepiece

    path = str(files.directory / filename)
    try:
        sentencepiece.SentencePieceProcessor(model_file=path)  # transformers would retry it as tiktoken's
    except (OSError, RuntimeError) as error:
        raise MTIError(
            f"{filename} of {files.name} is not a SentencePiece model ({get_first_line(error)}); "
            "replace it, or add the checkpoint's tokenizer.json"
        ) from error
    tokenizer = load_pretrained("AutoTokenizer", files, vocab_file=path)
    # A family's class supplies the special tokens, but hard-codes the algorithm, the normalizer and the
    # unknown id of that family's first checkpoint. The generic class reads those from the file.
    if type(tokenizer).__name__ != "TokenizersBackend":
        generic = load_pretrained("TokenizersBackend", files, vocab_file=path).backend_tokenizer
        for component in ("model", "normalizer", "pre_tokenizer", "decoder"):
            setattr(tokenizer.backend_tokenizer, component, getattr(generic, component))
    return tokenizer
