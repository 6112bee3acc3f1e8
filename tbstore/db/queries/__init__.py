"""Named queries on the private tables. No module outside `db` names the schema tb_private."""
