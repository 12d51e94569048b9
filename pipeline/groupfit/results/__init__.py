"""Result tables: their schemas, builders, writers, views, migrations and exports."""
