"""Ranks the settings from files, variables and flags, and separates the server's from the models'."""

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
    defaults: list[Setting]  # For every model. Its serving.properties ranks between this and `overrides`.
    overrides: list[Setting]


def server_settings(config: list[Setting], flags: list[Setting], lowest: list[Setting]) -> Settings:
    given = [*lowest, *config, *variables.serving_variables(), *variables.sagemaker_variables(), *flags]
    return Settings(filter(_is_server_setting, given), SERVER_DECLARATIONS)


def rank_settings(
    config: list[Setting], flags: list[Setting], tgi_variables: tgi.Values, tgi_flags: tgi.Values
) -> Ranked:
    """Also sets the environment variables that the log and `huggingface_hub` read."""
    lowest, flags = tgi.settings_of(tgi_variables), [*tgi.settings_of(tgi_flags), *flags]
    server = server_settings(config, flags, lowest)
    server.check()
    choose_log(server)
    tgi.pass_on_to_hub({**tgi_variables, **tgi_flags})
    low, is_model_key = [*config, *variables.serving_variables()], Settings().knows
    general = [setting for setting in low if is_model_key(setting.key.strip()) or setting.key.startswith("option.")]
    for setting in (setting for setting in low if setting not in general):
        for warning in Settings([setting], SERVER_DECLARATIONS + DECLARATIONS).warnings():
            if setting in config or "Did you mean" in warning:  # Kubernetes sets SERVING_PORT and the like.
                warn(warning)
    for warning in tgi.warnings({**tgi_variables, **tgi_flags}):
        warn(warning)
    defaults = [
        *(setting for setting in lowest if not _is_server_setting(setting)),
        *variables.fallback_variables(),
        *general,
        *variables.option_variables(),
    ]
    overrides = [setting for setting in [*variables.sagemaker_variables(), *flags] if not _is_server_setting(setting)]
    return Ranked(server, defaults, overrides)


def _is_server_setting(setting: Setting) -> bool:
    return Settings(declarations=SERVER_DECLARATIONS).knows(setting.key.strip())
