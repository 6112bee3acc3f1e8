"""The contract with Feast's private API: it is as feast_internals.py expects, and no other module depends on it."""

import ast
import importlib
import inspect
import pkgutil
import re
from pathlib import Path

import pytest
from feast import utils
from feast.infra.online_stores.online_store import OnlineStore
from feast.infra.online_stores.redis import RedisOnlineStore
from feast_support import apply_repo

import tbstore
from tbstore.serving import feast_internals

ADVICE = "Feast has changed. Adapt tbstore/serving/feast_internals.py, then this test."
PARAMETERS_BY_FUNCTION = {
    "feast.utils:_get_cached_request_context": "registry project features full_feature_names",
    "feast.utils:_get_unique_entities": "table join_key_values entity_name_to_join_key_map",
    "feast.utils:_populate_response_from_feature_data": "requested_features read_rows indexes "
    "online_features_response full_feature_names table output_len include_feature_view_version_metadata",
    "feast.infra.online_stores.online_store:OnlineStore._read_features_per_fv": "self config grouped_refs "
    "join_key_values entity_name_to_join_key_map online_features_response full_feature_names "
    "include_feature_view_version_metadata",
    "feast.infra.online_stores.online_store:OnlineStore._read_features_per_fv_async": "self config grouped_refs "
    "join_key_values entity_name_to_join_key_map online_features_response full_feature_names "
    "include_feature_view_version_metadata",
    "feast.data_source:DataSource._to_proto_impl": "self",
    "feast.infra.offline_stores.offline_store:RetrievalJob._to_arrow_internal": "self timeout",
    "feast.infra.online_stores.helpers:_mmh3": "key",
    "feast.infra.online_stores.helpers:_redis_key": "project entity_key entity_key_serialization_version",
    "feast.infra.online_stores.redis:RedisOnlineStore._get_client": "self online_store_config",
    "feast.infra.online_stores.sqlite:SqliteOnlineStore._get_db_path": "config",
    "feast.infra.utils.postgres.connection_utils:_get_conn": "config",
}
# The wrappers name these leading parameters, and pass on any others.
PARAMETERS_BY_PATCHED_FUNCTION = {
    "feast:FeatureStore.push": "self push_source_name df allow_registry_cache to",
    "feast:FeatureStore.push_async": "self push_source_name df allow_registry_cache to",
    "feast:FeatureStore.precompute_feature_service": "self feature_service_name",
    "feast:FeatureStore.get_historical_features": "self entity_df",
    "feast.feature_server:get_app": "store",
    "feast.repo_operations:_get_repo_contents": "repo_path project_name repo_config",
    "feast:FeatureStore.apply": "self objects",
    "feast:FeatureStore.teardown": "self",
    "feast:FeatureStore.materialize": "self",
    "feast:FeatureStore.materialize_incremental": "self",
    "feast:FeatureStore._materialize_odfv": "self feature_view start_date end_date",
    "feast.infra.passthrough_provider:PassthroughProvider.__init__": "self config",
}
NAMEDTUPLE_METHODS = {"_asdict", "_replace", "_fields", "_make"}


def get_parameter_names(function_path):
    try:
        return list(inspect.signature(pkgutil.resolve_name(function_path)).parameters)
    except (ImportError, AttributeError):
        pytest.fail(f"{function_path} does not exist. {ADVICE}")


def is_private(name):
    return name.startswith("_") and not name.endswith("__")


def is_feast_module(name):
    return name.partition(".")[0] == "feast"


def find_feast_imports(tree):
    """Return the dotted path of each name that `tree` imports from Feast, by its local name."""
    paths = {}
    for node in ast.walk(tree):
        if isinstance(node, ast.ImportFrom):
            paths |= {alias.asname or alias.name: f"{node.module}.{alias.name}" for alias in node.names}
        elif isinstance(node, ast.Import):
            paths |= {alias.asname or alias.name.partition(".")[0]: alias.name for alias in node.names}
    return {name: path for name, path in paths.items() if is_feast_module(path)}


def find_private_accesses(tree):
    """Return the private names that `tree` imports from Feast or reads from other objects, and its patches."""
    imports = find_feast_imports(tree)
    names = {part for path in imports.values() for part in path.split(".") if is_private(part)}
    for node in ast.walk(tree):
        if isinstance(node, ast.Attribute):
            owner = ast.unparse(node.value)
            is_patch = isinstance(node.ctx, ast.Store) and owner.partition(".")[0] in imports
            if is_patch or (is_private(node.attr) and owner != "self"):
                names.add(node.attr)
        elif isinstance(node, ast.Call) and ast.unparse(node.func) in ("getattr", "setattr"):
            attribute = node.args[1].value if isinstance(node.args[1], ast.Constant) else ""
            is_patch = ast.unparse(node.func) == "setattr" and ast.unparse(node.args[0]) in imports
            if is_patch or is_private(attribute):
                names.add(attribute)
    return names - NAMEDTUPLE_METHODS


def find_private_members(cls):
    """Return the private methods that the source of `cls` defines, and the private attributes that it uses on self."""
    return set(filter(is_private, re.findall(r"(?:def |self\.)(\w+)", inspect.getsource(cls))))


def find_private_overrides(module):
    """Return the private members that classes of `module` share with their base classes in Feast."""
    names = set()
    for _, cls in inspect.getmembers(module, inspect.isclass):
        if cls.__module__ == module.__name__:
            for base in cls.__mro__:
                if is_feast_module(base.__module__):
                    names |= find_private_members(cls) & find_private_members(base)
    return names


def find_private_names(module):
    return find_private_accesses(ast.parse(inspect.getsource(module))) | find_private_overrides(module)


@pytest.mark.parametrize("function_path", PARAMETERS_BY_FUNCTION)
def test_private_function_signature_is_unchanged(function_path):
    assert get_parameter_names(function_path) == PARAMETERS_BY_FUNCTION[function_path].split(), ADVICE


@pytest.mark.parametrize("function_path", PARAMETERS_BY_PATCHED_FUNCTION)
def test_patched_function_signature_is_unchanged(function_path):
    expected = PARAMETERS_BY_PATCHED_FUNCTION[function_path].split()
    assert get_parameter_names(function_path)[: len(expected)] == expected, ADVICE


def test_feast_still_uses_override_and_redis_timestamp_field():
    assert "self._read_features_per_fv(" in inspect.getsource(OnlineStore.get_online_features), ADVICE
    assert 'f"_ts:{' in inspect.getsource(RedisOnlineStore.online_write_batch), ADVICE
    assert "``seq:<project>:<feature view>:`` + the entity's hash key" in RedisOnlineStore.online_append.__doc__, ADVICE


def test_request_context_layout_and_caching_are_unchanged(store):
    feast = apply_repo(store)
    feast.refresh_registry()
    arguments = feast.registry, feast.project, ["user_stats:events"], True
    assert len(utils._get_cached_request_context(*arguments)) == len(feast_internals.RequestContext._fields), ADVICE
    context = feast_internals.get_request_context(*arguments)
    assert context.on_demand_views == [], ADVICE
    assert context.join_keys_by_entity_name["user"] == "user_id", ADVICE
    assert "user_id" in context.join_keys, ADVICE
    assert [(view.name, fields) for view, fields in context.fields_by_view] == [("user_stats", ["events"])], ADVICE
    assert context.request_data_columns == set(), ADVICE
    assert feast_internals.get_request_context(*arguments).fields_by_view is context.fields_by_view, ADVICE


def test_contract_lists_every_private_name():
    expected = {re.split(r"[.:]", function_path)[-1] for function_path in PARAMETERS_BY_FUNCTION}
    assert find_private_names(feast_internals) == expected


def test_other_modules_use_no_private_feast_name():
    package_directory = Path(tbstore.__file__).parent
    names_by_module = {}
    for path in package_directory.rglob("*.py"):
        parts = path.relative_to(package_directory.parent).with_suffix("").parts
        source = path.read_text("utf-8")
        uses_feast = parts[1] == "serving" or ("feast" in source and find_feast_imports(ast.parse(source)))
        if uses_feast and "_bundled" not in parts:
            module = importlib.import_module(".".join(parts).removesuffix(".__init__"))
            names_by_module[module.__name__] = find_private_names(module)
    assert [name for name, private_names in names_by_module.items() if private_names] == [feast_internals.__name__]


@pytest.mark.parametrize(
    "source",
    [
        "from feast.utils import _name",
        "from feast import utils; utils._name()",
        "store._name",
        "getattr(store, '_name')",
        "from feast import FeatureStore; FeatureStore.name = None",
        "import feast; setattr(feast, 'name', None)",
    ],
)
def test_scan_detects_private_access(source):
    assert len(find_private_accesses(ast.parse(source))) == 1
