"""Puts the settings from files, variables and flags in their order, and tells the server's from the models'."""

import json
from dataclasses import dataclass
from importlib.resources import files

from headrace.contracts.settings import DECLARATIONS, Declarations, Setting, Settings
from headrace.launch import tgi, variables
from headrace.launch.output import choose_log, warn

SERVER_DECLARATIONS: Declarations = json.loads(files(__package__).joinpath("settings.json").read_bytes())


@dataclass(frozen=True, slots=True)
class Ranked:
    server: Settings
    defaults: list[Setting]  # For every model. Its own file ranks between these two.
    overrides: list[Setting]


def server_settings(config: list[Setting], flags: list[Setting], lowest: list[Setting]) -> Settings:
    given = [*lowest, *config, *variables.serving_variables(), *variables.sagemaker_variables(), *flags]
    return Settings(filter(_is_servers, given), SERVER_DECLARATIONS)


def rank_settings(
    config: list[Setting], flags: list[Setting], tgi_variables: tgi.Values, tgi_flags: tgi.Values
) -> Ranked:
    """It also sets the variables that the log and the Hub's library read."""
    lowest, flags = tgi.settings_of(tgi_variables), [*tgi.settings_of(tgi_flags), *flags]
    server = server_settings(config, flags, lowest)
    server.check()
    choose_log(server)
    tgi.pass_on_to_hub({**tgi_variables, **tgi_flags})
    low, is_models = [*config, *variables.serving_variables()], Settings().knows
    general = [each for each in low if is_models(each.key.strip()) or each.key.startswith("option.")]
    for each in (each for each in low if each not in general):
        for warning in Settings([each], SERVER_DECLARATIONS + DECLARATIONS).warnings():
            if each in config or "Did you mean" in warning:  # Kubernetes sets SERVING_PORT and the like.
                warn(warning)
    for warning in tgi.warnings({**tgi_variables, **tgi_flags}):
        warn(warning)
    defaults = [
        *(e for e in lowest if not _is_servers(e)),
        *variables.fallback_variables(),
        *general,
        *variables.option_variables(),
    ]
    return Ranked(server, defaults, [e for e in [*variables.sagemaker_variables(), *flags] if not _is_servers(e)])


def _is_servers(setting: Setting) -> bool:
    return Settings(declarations=SERVER_DECLARATIONS).knows(setting.key.strip())
