"""From the names that settings and sessions use to models that can be called."""

import logging
from collections.abc import Mapping, Sequence
from types import MappingProxyType

import trio
from msgspec.structs import replace

from turnkeeper import jsontext
from turnkeeper.config.schema import AgentConfig, Config, ModelChoice, ModelOptions, Params
from turnkeeper.errors import ConfigError
from turnkeeper.models import local
from turnkeeper.models.model import Model, ModelInfo
from turnkeeper.models.providers import (
    APIS,
    BUILT_IN,
    LOGINS,
    describe,
    endpoint_of,
    key_in_environment,
    key_variables,
    merged,
)
from turnkeeper.models.transport import Transports

log = logging.getLogger(__name__)

_KEYED = {name: known.default_model for name, known in BUILT_IN.items() if known.default_model}
_KEY_VARIABLES = ", ".join(key_variables(provider)[0] for provider in _KEYED)
_NO_PARAMS = Params()


class Catalog:
    """Every model of one runtime. Each is built when first used, and then shared.

    `overrides` are a program's own models, by `provider/id`.
    """

    def __init__(
        self, config: Config, overrides: Mapping[str, Model] = MappingProxyType({})
    ) -> None:
        self._config = config
        self._own_refs = tuple(overrides)
        self._models = dict(overrides)
        self._chains: dict[tuple[str, ModelChoice, str | None], Sequence[Model]] = {}
        self._described: dict[str, ModelInfo] = {}
        self._transports = Transports(config.environ)
        self._local: local.LocalModel | None = None

    def resolve(self, name: str, agent: AgentConfig) -> Model:
        """The model with this `provider/id`, alias or bare id. Raises `ConfigError`."""
        ref = self._ref(name, agent)
        return self._model(ref, _params(ref, agent))

    def chain(
        self, agent: AgentConfig, override: str | None = None, *, primary: str | None = None
    ) -> Sequence[Model]:
        """The models to try, in order.

        `override` is a model that a person chose, which has no fallback. `primary` is one that a
        job names: it takes the place of the agent's own, and has the agent's fallbacks.

        One that cannot be used is skipped. If none can, the first one's `ConfigError` is raised.
        """
        if primary:
            agent = replace(agent, model=replace(agent.model, primary=primary))
        key = (agent.id, agent.model, override)
        if (chain := self._chains.get(key)) is None:
            models, skipped = [], []
            for name in [override] if override else [self._primary(agent), *agent.model.fallbacks]:
                try:
                    models.append(self.resolve(name, agent))
                except ConfigError as error:
                    skipped.append((name, error))
            if not models:
                raise skipped[0][1]
            for name, problem in skipped:
                log.warning("Agent %s cannot use %s. %s", agent.id, name, problem)
            chain = self._chains[key] = tuple(dict.fromkeys(models))
        return chain

    def describe(self, agent: AgentConfig, override: str | None = None) -> ModelInfo | None:
        """What is known of the first model of the chain, whether or not it can be called."""
        if chain := self._chains.get((agent.id, agent.model, override)):
            return chain[0].info
        try:
            return self._info(self._ref(override or self._primary(agent), agent))
        except ConfigError:
            return None

    def infos(self) -> list[ModelInfo]:
        """Every model that the program or the config names, and each agent's default."""
        infos = [self._info(ref) for ref in self._listed_refs()]
        for agent in self._config.agents.values():
            names = (None, *agent.model.fallbacks, *agent.models)
            infos += filter(None, (self.describe(agent, name) for name in names))
        return list({info.ref: info for info in infos}.values())

    def default_notice(self, agent: AgentConfig) -> str | None:
        """Which model was picked for an agent that names none, and how to change that."""
        if agent.model.primary or self._own_refs or not (ref := self._default_ref()):
            return None
        setting = f"agents.defaults.model in {self._config.path}"
        if ref == local.INFO.ref:
            return (
                f"Using {ref}, a tiny model that is only for trying things out. "
                f"For a capable one, set one of {_KEY_VARIABLES}, or {setting}."
            )
        return f"Using {ref}. To choose another model, set {setting}."

    async def prepare(self, agent: AgentConfig) -> None:
        """Load the agent's model if it runs in this process, or ask a local server its window.

        Raises `ConfigError`, or `ModelError` when a download fails.
        """
        from turnkeeper.models.client import HttpModel

        model = self.chain(agent)[0]
        if isinstance(model, HttpModel | local.LocalModel):
            await model.prepare()

    async def aclose(self) -> None:
        with trio.CancelScope(shield=True):
            if self._local:
                await self._local.aclose()
            await self._transports.aclose()

    def _primary(self, agent: AgentConfig) -> str:
        if name := agent.model.primary or self._default_ref():
            return name
        raise ConfigError(
            f"No model is configured. Set one of {_KEY_VARIABLES}, or agents.defaults.model in "
            f"{self._config.path}. To try Turnkeeper with no key, {local.HOW_TO_INSTALL}."
        )

    def _default_ref(self) -> str | None:
        refs = self._listed_refs() or [
            f"{provider}/{model_id}"
            for provider, model_id in _KEYED.items()
            if key_in_environment(provider, self._config.environ)
        ]
        if refs:
            return refs[0]
        return local.INFO.ref if local.is_installed() else None

    def _listed_refs(self) -> list[str]:
        blocks = self._config.models.providers.items()
        return [*self._own_refs, *(f"{name}/{m.id}" for name, b in blocks for m in b.models)]

    def _ref(self, name: str, agent: AgentConfig) -> str:
        name = name.strip()
        for ref, options in agent.models.items():
            if options.alias and options.alias.lower() == name.lower():
                name = ref
                break
        if name in self._models or name == local.INFO.ref:
            return name
        provider, _, model_id = name.partition("/")
        for known in (*self._config.models.providers, *BUILT_IN):
            if model_id and known.lower() == provider.lower():
                return f"{known}/{model_id}"

        refs = (*self._listed_refs(), *agent.models, agent.model.primary, *agent.model.fallbacks)
        matches = sorted({ref for ref in refs if ref and ref.partition("/")[2] == name and name})
        if len(matches) == 1:
            return self._ref(matches[0], agent)
        if matches:
            raise ConfigError(f"The model {name!r} could be {' or '.join(matches)}. Name one.")
        if not model_id:
            raise ConfigError(
                f"There is no model {name!r}. Write it as provider/model, or give it an alias "
                "in agents.defaults.models."
            )
        if provider in LOGINS:
            raise ConfigError(
                f"The provider {provider} needs a login that Turnkeeper does not support. "
                f"Instead, {LOGINS[provider]}."
            )
        raise ConfigError(
            f"The model {name!r} names an unknown provider. Use one of {', '.join(BUILT_IN)}, or "
            f"set models.providers.{provider}.baseUrl and .apiKey in {self._config.path}."
        )

    def _info(self, ref: str) -> ModelInfo:
        if model := self._models.get(ref):
            return model.info
        if ref == local.INFO.ref:
            return local.INFO
        if ref not in self._described:
            provider, _, model_id = ref.partition("/")
            self._described[ref] = describe(self._config, provider, model_id, _NO_PARAMS).info
        return self._described[ref]

    def _model(self, ref: str, params: Params) -> Model:
        """Agents share a model unless they give it different `params`."""
        is_plain = params == _NO_PARAMS or ref in self._own_refs or ref == local.INFO.ref
        key = ref if is_plain else f"{ref} {jsontext.encode(params).decode()}"
        if key not in self._models:
            self._models[key] = self._build(ref, params)
        return self._models[key]

    def _build(self, ref: str, params: Params) -> Model:
        from turnkeeper.models.client import HttpModel

        if ref == local.INFO.ref:
            self._local = local.LocalModel()
            return self._local
        provider, _, model_id = ref.partition("/")
        known = describe(self._config, provider, model_id, params)
        info = known.info
        if info.api not in APIS:
            raise ConfigError(
                f"The model {info.ref} uses the API {info.api!r}, which Turnkeeper does not "
                f"support. Set its api, under models.providers.{info.provider}, to one of "
                f"{', '.join(APIS)}, with a baseUrl that serves it."
            )
        endpoint = endpoint_of(self._config, info.provider)
        return HttpModel(info, known.settings, endpoint, known.rules, self._transports.to(endpoint))


def _params(ref: str, agent: AgentConfig) -> Params:
    options = agent.models.get(ref) or ModelOptions()
    return merged(agent.params, options.params)
