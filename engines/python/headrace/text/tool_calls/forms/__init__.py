"""Each family's form of reasoning and tool calls. To add one, write its file and list it here."""

import re
from functools import lru_cache

from headrace.text.tool_calls.form import Form
from headrace.text.tool_calls.forms.gemma4 import GEMMA_4
from headrace.text.tool_calls.forms.glm import GLM
from headrace.text.tool_calls.forms.granite import GRANITE_3
from headrace.text.tool_calls.forms.harmony import HARMONY
from headrace.text.tool_calls.forms.hermes import HERMES
from headrace.text.tool_calls.forms.lfm2 import LFM_2
from headrace.text.tool_calls.forms.llama import LLAMA
from headrace.text.tool_calls.forms.mistral import MISTRAL, MISTRAL_LIST
from headrace.text.tool_calls.forms.nemotron import NEMOTRON_2
from headrace.text.tool_calls.forms.phi import PHI
from headrace.text.tool_calls.forms.qwen_xml import QWEN_XML

FORMS = MISTRAL, MISTRAL_LIST, QWEN_XML, GLM, GEMMA_4, HARMONY, LFM_2, PHI, GRANITE_3, NEMOTRON_2, HERMES, LLAMA
"""The first whose sign is in a template wins."""

FALLBACK = HERMES
"""What a model is asked for if its template has no known form."""


@lru_cache(maxsize=16)
def detect_form(template: str) -> Form | None:
    return next((form for form in FORMS if re.search(form.sign, template, re.DOTALL)), None)


def reasons_in(form: Form, template: str) -> bool:
    return form.reasoning_start.write() in template or form.reasoning_end.write() in template
