"""Checks texts against grammars, with a byte tokenizer that has a family's special tokens."""

from functools import cache
from types import SimpleNamespace

from chat_templates import FAMILIES
from headrace.checkpoints.pretrained_tokenizer import PretrainedTokenizer
from headrace.engine.sampling.grammar import Grammars
from headrace.text.grammar.compiling import grammar_of
from headrace.text.grammar.simplify import schemas_of
from headrace.text.request import TextRequest
from headrace.text.tool_calls.forms import detect_form
from headrace.text.tool_calls.syntax import OutputSyntax, Reasoning
from tiny_models import byte_tokenizer


@cache
def runner_of(name):
    tokenizer = byte_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": FAMILIES[name].special.split()})
    runner = SimpleNamespace(tokenizer=PretrainedTokenizer(tokenizer, ()), vocab_size=len(tokenizer))
    runner.grammars = Grammars(runner)
    return runner


def syntax_of(name, tools, reasoning=Reasoning.POSSIBLE):
    return OutputSyntax(reasoning, detect_form(FAMILIES[name].template), tools, schemas_of(tools))


def tool_grammar(name, tools=None, constraint=None):
    request, runner = TextRequest([], "prompt", "max_tokens", constraint=constraint), runner_of(name)
    return grammar_of(request, tools and syntax_of(name, tools), runner, runner.grammars)


def accepts(name, grammar, text):
    """Whether the masks allow the text, and then an end token."""
    tokenizer, matcher = runner_of(name).tokenizer, grammar.copy()
    for token_id in [*tokenizer.encode(text, add_special_tokens=False), *tokenizer.end_token_ids]:
        if not matcher.allowed()[token_id // 8] >> token_id % 8 & 1:
            return False
        matcher.advance(token_id)
    return True
