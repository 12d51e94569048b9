"""The SQL statements, shipped as package data. groupfit.runtime.sql.render_sql_file fills their placeholders."""
