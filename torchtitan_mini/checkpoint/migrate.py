"""This module upgrades the manifest of an earlier release, so that no other code sees its spellings or its gaps.

`read_manifest` calls `upgrade` once. To change what a field means or how it is spelt, raise SCHEMA_VERSION and add a
step here. A new field whose default is right for every older checkpoint needs neither. data/legacy.py has the part
that concerns the data's state.
"""

from typing import Any

from torchtitan_mini.config.keys import all_keys, dotted_keys, flatten, nested_keys
from torchtitan_mini.config.load import config_from, to_toml
from torchtitan_mini.config.model import INIT_KEYS, llama3_scaling
from torchtitan_mini.config.schema import Config
from torchtitan_mini.config.translation import ROPE_FACTOR, with_present_spellings
from torchtitan_mini.data.legacy import upgraded_state
from torchtitan_mini.utils.errors import UserError

Table = dict[str, Any]

# SCHEMA_VERSION is the version of the manifest's fields. A manifest that has no `schema_version` is of version 0.
SCHEMA_VERSION = 1
CONFIG_FIELDS = ("config", "written_config")


def upgrade(manifest: Table) -> Table:
    """Return the manifest as this release would have written it. The argument is not changed."""
    if manifest.get("schema_version", 0) < 1:
        manifest = _with_missing_fields(_respelled(manifest))
    configs = {name: _with_later_keys(manifest[name]) for name in CONFIG_FIELDS if manifest.get(name)}
    return manifest | configs | {"schema_version": SCHEMA_VERSION}


def _with_later_keys(config: Table) -> Table:
    """Add the keys that a saved config predates, with their defaults, so that a job which sets one counts as changed.

    A new key's default has to do what earlier releases did. The keys that describe the model are left to `shape`.
    """
    defaults = {
        key: value for key, value in flatten(Config()).items() if key in INIT_KEYS or not key.startswith("model.")
    }
    config = defaults | config
    for key in defaults:
        table_class = all_keys()[key].table_class
        if table_class:
            fields = {name: field for name, field in table_class.model_fields.items() if not field.is_required()}
            config[key] = [{name: field.default for name, field in fields.items()} | table for table in config[key]]
    return config


def _respelled(manifest: Table) -> Table:
    """Translate the model's shape, the configs and the data's state of version 0."""
    upgraded = manifest | {"shape": _upgrade_shape(manifest["shape"])}
    config_fields = [name for name in CONFIG_FIELDS if manifest.get(name)]
    for name in config_fields:
        upgraded[name] = _upgrade_config(manifest[name])
    if manifest.get("phases"):
        records = [record | {"keys": with_present_spellings(record["keys"])} for record in manifest["phases"]]
        if (manifest.get("written_config") or {}).get(ROPE_FACTOR) is not None:
            # The first record has the values that the phases replace, and the shorthand had left the table's unset.
            keys = records[0]["keys"]
            keys.update({key: upgraded["written_config"][key] for key in keys if key.startswith("model.rope_scaling.")})
        upgraded["phases"] = records
    if manifest.get("data_state"):
        configs = [upgraded[name] for name in config_fields]
        identity = manifest["data_identity"]
        upgraded["data_state"] = upgraded_state(manifest["data_state"], identity, configs, manifest["step"])
    return upgraded


def _with_missing_fields(manifest: Table) -> Table:
    """Add the fields that version 0 may lack, and whose defaults would be wrong for it."""
    return manifest | {
        "config_files": manifest.get("config_files") or [manifest["config"]["job.config_file"]],
        "configs": manifest.get("configs") or _config_history(manifest),
        # The run may have trained on conversations, and the empty template means an unknown one.
        "chat_templates": manifest.get("chat_templates", [""]),
    }


def _config_history(manifest: Table) -> list[Table]:
    """Rebuild the one config that is known of a run from before there was a history."""
    first_step = manifest["trunk"]["step"] if manifest.get("trunk") else 0
    try:
        config = config_from(manifest.get("written_config") or manifest["config"])
    except UserError:  # The weights must still open, even if this release refuses one of the settings.
        return []
    return [{"step": first_step, "toml": to_toml(config)}]


def _upgrade_shape(shape: Table) -> Table:
    shape = dict(shape)
    factor = shape.pop("rope_scaling_factor", 1)
    if factor != 1:
        shape["rope_scaling"] = llama3_scaling(factor)
    if shape.get("norm_type") == "fused_rmsnorm":
        shape["norm_type"] = "rmsnorm"
    return shape


def _upgrade_config(config: Table) -> Table:
    config = with_present_spellings(config)
    if config.get("phases"):
        config["phases"] = [_upgrade_phase(table) for table in config["phases"]]
    return config


def _upgrade_phase(table: Table) -> Table:
    if "model" not in table:
        return table
    keys = with_present_spellings(dotted_keys({"model": table["model"]}))
    return table | nested_keys(keys)
