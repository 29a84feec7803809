"""Alembic migrations, applied by `Database.migrate` before a process uses the database."""
