"""Writes the SQL templates, rendered for one server, into a directory for sqlfluff."""

import shutil
import sys
from pathlib import Path

from tbstore.db.sql_files import SQL_DIRECTORY, read_sql_files, render_sql_file

output_directory = Path(sys.argv[1])
output_directory.mkdir()
shutil.copy(SQL_DIRECTORY / "column_comments.sql", output_directory)
for name in read_sql_files():
    (output_directory / f"{name}.sql").write_text(render_sql_file(name, is_distributed=False), "utf-8")
