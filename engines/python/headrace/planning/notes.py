"""Collects what planning has to tell the user, for the log or for `headrace check`."""

import logging
from dataclasses import dataclass, field

log = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Notes:
    """The caller creates this, so it keeps the messages that came before a ConfigError, which often explain it."""

    infos: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)
    is_logged: bool = True  # At once, because a long download or install may follow.

    def info(self, message: str) -> None:
        self.infos.append(message)
        if self.is_logged:
            log.info("%s", message)

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        if self.is_logged:
            log.warning("%s", message)
