"""A tiny model that runs on this machine, so that Turnkeeper can be tried with no key."""

from turnkeeper.models.local.model import HOW_TO_INSTALL, INFO, LocalModel, is_installed

__all__ = ["HOW_TO_INSTALL", "INFO", "LocalModel", "is_installed"]
