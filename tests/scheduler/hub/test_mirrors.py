"""Rate limits, mirrors and proxies that answer oddly, and secrets that must not get out."""

import base64
import hashlib
import math
import time
from email.utils import formatdate

import pytest

from tests.scheduler.hub.driver import FILES, NAME, WEIGHTS, contents
from tests.scheduler.hub.mock_hub import Fault

SECRET = "hunter2"


@pytest.mark.parametrize("form", ["seconds", "date", "ratelimit"])
def test_the_wait_that_the_hub_asks_for_is_kept(client, hub, form):
    hub.forced_until = time.time() + 1
    headers = {
        "seconds": {"Retry-After": 1},
        "date": {"Retry-After": formatdate(math.ceil(hub.forced_until), usegmt=True)},
        "ratelimit": {"RateLimit": '"resolvers";r=0;t=1'},
    }[form]
    hub.forced_reply = (429, headers)
    assert contents(client.resolve()) == FILES


def test_a_wait_is_kept_in_the_middle_of_a_download(client, hub):
    hub.faults[NAME] = [Fault(cut_after=100), Fault(status=429, headers={"Retry-After": 1})]
    assert contents(client.resolve()) == FILES
    assert client.log.count("Trying again in") == client.log.count("again in 1 s: the hub") == 1


def test_a_wait_of_hours_is_refused(client, hub):
    hub.forced_reply = (429, {"Retry-After": 7200})
    assert "asks for a wait of 7200 s" in client.error()
    assert len(hub.requests) == 1


@pytest.mark.parametrize(
    "reply",
    [
        (404, {}),
        (404, {"X-Error-Code": "RepoNotFound"}),
        (200, {"Content-Type": "text/html"}),
        (302, {"Location": "/sign-in"}),
        (400, {}),
        (407, {}),
        (429, {"Retry-After": 300}),
    ],
    ids=str,
)
def test_a_cached_model_serves_whatever_answers_for_the_hub(client, hub, reply):
    folder = client.resolve()
    hub.forced_reply = reply
    assert client.resolve() == folder
    assert "Using the cached copy" in client.log and "Trying again" not in client.log


def test_a_page_in_place_of_newer_weights_leaves_the_cached_model(client, hub):
    folder = client.resolve()
    hub.publish(FILES | {NAME: b"newer"})
    hub.faults[NAME] = [Fault(body=b"<html>Blocked.</html>")] * 2
    assert client.resolve() == folder
    assert "Using the cached copy" in client.log


def test_a_revision_that_the_hub_has_dropped_is_not_served_from_the_cache(client, hub):
    client.resolve()
    hub.refs.clear()
    assert "no revision main" in client.error()


def test_a_proxy_may_hide_the_sizes_of_small_files(client, hub):
    hub.hides_sizes = True
    hub.faults["config.json"] = [Fault(cut_after=5)]
    assert contents(client.resolve()) == FILES


@pytest.mark.parametrize("kind", ["md5", "sha1"])
def test_a_mirror_may_have_etags_of_its_own(client, hub, kind):
    hub.header_overrides[NAME] = {"X-Linked-Etag": hashlib.new(kind, WEIGHTS).hexdigest()}
    hub.faults[NAME] = [Fault(body=b"<html>Wait.</html>")]
    assert contents(client.resolve()) == FILES
    assert ("only its size is checked" in client.log) == (kind == "md5")


@pytest.mark.parametrize("variables", [{}, {"HF_TOKEN": SECRET}], ids=["saved", "variable"])
def test_no_token_is_sent_when_implicit_tokens_are_disabled(client, hub, variables):
    client.cache.mkdir(parents=True)
    (client.cache.parent / "token").write_text(SECRET)
    client.env |= variables | {"HF_HUB_DISABLE_IMPLICIT_TOKEN": "1"}
    client.resolve()
    assert {request.authorization for request in hub.requests} == {None}

    hub.forced_reply = (401, {"X-Error-Code": "GatedRepo"})
    assert "unset HF_HUB_DISABLE_IMPLICIT_TOKEN" in client.error(revision="other")


def test_a_login_in_the_endpoint_goes_to_the_mirror_alone(client, hub):
    client.env["HF_ENDPOINT"] = hub.url.replace("://", f"://me:{SECRET}%21@")
    client.resolve()
    basic = "Basic " + base64.b64encode(f"me:{SECRET}!".encode()).decode()
    assert {(r.at_store, r.authorization) for r in hub.requests} == {(False, basic), (True, None)}


@pytest.mark.parametrize("reply", [(401, {"X-Error-Code": "GatedRepo"}), (200, {})], ids=str)
def test_a_login_in_the_endpoint_is_in_no_message(client, hub, reply):
    hub.forced_reply = reply
    assert hub.url in client.error(env={"HF_ENDPOINT": hub.url.replace("//", f"//me:{SECRET}@")})
    assert SECRET not in client.log


@pytest.mark.parametrize("variable", ["HF_ENDPOINT", "http_proxy"])
def test_an_unusable_url_is_named_and_not_shown(client, hub, variable):
    url = hub.url.replace("http://", f"htp://me:{SECRET}@")
    assert variable in client.error(env={variable: url})
    assert SECRET not in client.log


def test_a_signed_url_is_in_no_message(client, hub):
    hub.header_overrides[NAME] = {"Location": f"s3://127.0.0.1/weights?signature={SECRET}"}
    assert "not an http" in client.error()
    assert SECRET not in client.log
