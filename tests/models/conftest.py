import pytest

from tests.mock_provider import APIS, MockProvider
from tests.models.setting import catalog_of


@pytest.fixture
def provider():
    with MockProvider() as provider:
        yield provider


@pytest.fixture(params=APIS)
def api(request):
    return request.param


@pytest.fixture
async def connect(provider):
    """Makes models that talk to `provider`, and closes them afterwards."""
    catalogs = []

    def connect(api=APIS[0], *, environ=None, block=None, **settings):
        models = provider.config(api, **settings)["models"]
        models["providers"]["mock"].update(block or {})
        catalog, agent = catalog_of(models["providers"], environ)
        catalogs.append(catalog)
        return catalog.chain(agent)[0]

    yield connect
    for catalog in catalogs:
        await catalog.aclose()
