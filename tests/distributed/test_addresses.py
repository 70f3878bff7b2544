"""A database's URL loses its secrets, and gets them back. This needs no database."""

import pytest

from rl_engine import secrets
from rl_engine.cli import main
from rl_engine.distributed.store import connection
from rl_engine.errors import UserError

STARRED = "redis://:***@127.0.0.1:1/0"


@pytest.fixture(autouse=True)
def nothing_known(monkeypatch):
    monkeypatch.setattr(secrets, "_original_urls", {})
    monkeypatch.delenv(connection.URL_VARIABLE, raising=False)
    monkeypatch.delenv(connection.PASSWORD_VARIABLE, raising=False)


@pytest.mark.parametrize("exported", [False, True])
@pytest.mark.parametrize(
    ("given", "whole"),
    [
        (STARRED, "redis://:a%40b@127.0.0.1:1/0"),
        ("redis://***@db", "redis://a%40b@db"),
        ("unix:///db?password=***&db=1", "unix:///db?password=a%40b&db=1"),
        ("rediss://:***@db?ssl_password=key", "rediss://:a%40b@db?ssl_password=key"),
        ("rediss://:own@db?ssl_password=***", "rediss://:own@db?ssl_password=a%40b"),
        ("mongodb://me:x***y@db", "mongodb://me:x***y@db"),
    ],
)
def test_only_stars_take_the_password_from_the_environment(given, whole, exported, monkeypatch):
    monkeypatch.setenv(connection.PASSWORD_VARIABLE, "a@b")
    shown = secrets.conceal_url(given)
    if exported:  # as for a resumed run, which knows only what config.json shows
        secrets._original_urls.clear()
        monkeypatch.setenv(connection.URL_VARIABLE, given)
    assert connection.reveal(shown) == whole


@pytest.mark.parametrize("given", [STARRED, "rediss://:***@db?ssl_password=key"])
def test_stars_with_no_password_are_refused(given, monkeypatch):
    monkeypatch.setenv(connection.URL_VARIABLE, given)
    with pytest.raises(UserError, match=connection.PASSWORD_VARIABLE):
        connection.reveal(secrets.conceal_url(given))


@pytest.mark.parametrize("words", [["--store", "s3cr3t@db:6379"], ["valkey://:s3cr3t@db"]])
def test_a_mistyped_url_is_quoted_without_its_password(words, capsys):
    try:
        code = main(["store", "status", *words])
    except SystemExit as error:
        code = error.code
    shown = "".join(capsys.readouterr())
    assert code == 2
    assert "***@db" in shown
    assert "s3cr3t" not in shown
