"""A model's own chat template. libllama only guesses its family, and drops such parts as a default system message."""

import json
import re
from datetime import datetime
from typing import NoReturn

from tiletwin._errors import InputError
from tiletwin._extras import import_extra

_TRAINING_MARK = re.compile(r"(\{%[-+]?\s*)(end)?generation(\s*[-+]?%\})")


def _refuse(message: str) -> NoReturn:
    raise ValueError(message)


def as_chat(template: str, question: str, bos_token: str, eos_token: str) -> str:
    """A user's message and the start of the answer, as transformers renders them. The template runs in a sandbox."""
    sandbox = import_extra("jinja2.sandbox", "ggml", "A chat template").ImmutableSandboxedEnvironment
    environment = sandbox(trim_blocks=True, lstrip_blocks=True, extensions=["jinja2.ext.loopcontrols"])
    environment.filters["tojson"] = lambda value, **how: json.dumps(value, **{"ensure_ascii": False, **how})
    environment.globals.update(raise_exception=_refuse, strftime_now=datetime.now().strftime)
    try:
        text: str = environment.from_string(_TRAINING_MARK.sub(r"\1\2with\3", template)).render(
            messages=[{"role": "user", "content": question}],
            add_generation_prompt=True,
            tools=None,
            documents=None,
            bos_token=bos_token,
            eos_token=eos_token,
        )
    except Exception as error:  # a template can fail as any program can
        raise InputError(f"The model's chat template failed ({error}). Give the whole prompt as text.") from None
    return text
