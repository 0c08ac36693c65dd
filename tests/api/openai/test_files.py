"""/v1/files through OpenAI's SDK. Kafka is down throughout, since files don't need it."""

import contextlib
import random
import secrets
import socket
from concurrent.futures import ThreadPoolExecutor

import httpx
import openai
import pytest

from queue_service.api.http import incoming
from queue_service.api.openai import file_uploads
from queue_service.settings import parse_settings
from queue_service.storage.drafts import PART_BYTES
from queue_service.storage.store import FileStore
from tests.support.service import Service, closed_port, eventually

BIG = random.Random(1).randbytes(PART_BYTES + 100_000)
FORM = {"Content-Type": "multipart/form-data; boundary=B"}
FILE_HEAD = b'--B\r\nContent-Disposition: form-data; name="file"; filename="x"\r\n\r\n'
END = b"--B--\r\n"


@contextlib.contextmanager
def api_alone(ledger_url, **changes):
    with closed_port() as port:
        places = {"kafka": {"bootstrap_servers": f"127.0.0.1:{port}"}}
        settings = parse_settings(places | {"postgres": {"url": ledger_url}} | changes)
        consumers = ("intake", "delivery", "upkeep", "replicas")
        with contextlib.closing(Service(settings, without=consumers)) as service:
            yield service


@pytest.fixture(scope="module")
def service(new_ledger):
    tenants = {"small": {"max_stored_bytes": 1000}}
    with api_alone(new_ledger(), tenants=tenants, retention={"files": "2d"}) as shared:
        yield shared


@pytest.fixture
def tenant():
    return f"t{secrets.token_hex(4)}"


@pytest.fixture
def sdk(service, tenant):
    return sdk_of(service, tenant)


@pytest.fixture
def http(service, sdk):
    return service.http_with(sdk.api_key)


def sdk_of(service, tenant):
    return openai.OpenAI(
        base_url=service.url + "/v1",
        api_key=service.new_key(tenant),
        _strict_response_validation=True,
        max_retries=0,
    )


def upload(sdk, data=b"x", name="a.jsonl", purpose="batch", **more):
    return sdk.files.create(file=(name, data), purpose=purpose, **more)


def field(name, value):
    return f'--B\r\nContent-Disposition: form-data; name="{name}"\r\n\r\n{value}\r\n'.encode()


def stored(service, tenant):
    rows = service.sql("SELECT size FROM ledger.file_totals WHERE tenant = $1", tenant)
    return sum(row["size"] for row in rows)


def begin_upload(service, key, length):
    sender = socket.create_connection(("127.0.0.1", service.port), timeout=30)
    head = f"POST /v1/files HTTP/1.1\r\nHost: h\r\nAuthorization: Bearer {key}\r\n"
    head += f"Content-Type: {FORM['Content-Type']}\r\nContent-Length: {length}\r\n\r\n"
    sender.sendall(head.encode())
    return sender


@pytest.mark.parametrize("data", [b"", b"\0\r\n--\xff", BIG], ids=["empty", "binary", "big"])
def test_a_file_is_uploaded_read_and_deleted(service, sdk, tenant, data):
    file = upload(sdk, data)
    assert (file.bytes, file.filename, file.purpose) == (len(data), "a.jsonl", "batch")
    assert file.expires_at - file.created_at == 2 * 86_400
    assert sdk.files.wait_for_processing(file.id) == file
    assert sdk.files.list().data == [file]
    content = sdk.files.content(file.id)
    assert content.read() == data
    assert content.response.headers["content-length"] == str(len(data))
    assert content.response.headers["x-content-type-options"] == "nosniff"
    assert sdk.files.delete(file.id).deleted
    assert (sdk.files.list().data, stored(service, tenant)) == ([], 0)
    for call in (sdk.files.retrieve, sdk.files.content, sdk.files.delete):
        with pytest.raises(openai.NotFoundError):
            call(file.id)


def test_every_route_needs_a_key_and_hides_other_tenants_files(service, sdk):
    file, nobody = upload(sdk), service.http_with(None)
    unknown = "file-" + "0" * 30
    assert {nobody.request(m, "/v1/files").status_code for m in ("GET", "POST")} == {401}
    assert service.http.get("/v1/files").json()["data"] == []
    for method, tail in (("GET", ""), ("GET", "/content"), ("DELETE", "")):
        assert nobody.request(method, f"/v1/files/{file.id}{tail}").status_code == 401
        theirs, never, odd = (
            service.http.request(method, f"/v1/files/{name}{tail}")
            for name in (file.id, unknown, "a%00b")
        )
        assert theirs.status_code == odd.status_code == 404
        assert theirs.text.replace(file.id, unknown) == never.text
    assert sdk.files.retrieve(file.id) == file


def test_listing_pages_filters_and_goes_on_after_a_deleted_file(sdk):
    made = [upload(sdk, purpose=purpose).id for purpose in ("batch", "vision") * 3]
    assert [file.id for file in sdk.files.list(limit=4)] == made[::-1]
    assert [file.id for file in sdk.files.list(limit=1, order="asc", purpose="vision")] == made[
        1::2
    ]
    assert not sdk.files.list(limit=6).has_more
    assert [sdk.files.delete(file.id).id for file in sdk.files.list(limit=2)] == made[::-1]
    for query in ({"limit": 0}, {"after": "x"}, {"order": "up"}, {"purpose": "\0"}):
        with pytest.raises(openai.BadRequestError):
            sdk.files.list(**query)


def test_a_file_expires_when_asked_and_within_retention(service, sdk):
    short, long = (
        upload(sdk, expires_after={"anchor": "created_at", "seconds": seconds})
        for seconds in (3600, 2_592_000)
    )
    assert [file.expires_at - file.created_at for file in (short, long)] == [3600, 2 * 86_400]
    service.sql("UPDATE ledger.files SET expires_at = now() WHERE id = $1", short.id)
    assert sdk.files.list().data == [long]
    with pytest.raises(openai.NotFoundError):
        sdk.files.content(short.id)


@pytest.mark.parametrize(
    ("name", "saved_as"),
    [
        ('a"; b=\r\nX: y', "\"a__ b___X_ y\"; filename*=UTF-8''a%22%3B%20b%3D__X%3A%20y"),
        ("é 100%.csv", "\"_ 100_.csv\"; filename*=UTF-8''%C3%A9%20100%25.csv"),
        ("../..\\.profile", "\"profile\"; filename*=UTF-8''profile"),
    ],
)
def test_a_name_stays_text(sdk, name, saved_as):
    file = upload(sdk, name=name)
    assert file.filename == name
    headers = sdk.files.content(file.id).response.headers
    assert headers["content-disposition"] == f"attachment; filename={saved_as}"


def test_fields_may_follow_the_file_and_arrive_a_byte_at_a_time(http):
    head = FILE_HEAD.replace(b'"x"', b'"a\0\xff"')
    body = head + b"one\r\n--A\r\n" + field("purpose", "vision") + END
    file = http.post("/v1/files", content=(bytes([b]) for b in body), headers=FORM).json()
    assert (file["purpose"], file["filename"]) == ("vision", "a\\0\ufffd")
    assert http.get(f"/v1/files/{file['id']}/content").content == b"one\r\n--A"


WHOLE = FILE_HEAD + b"x\r\n" + field("purpose", "batch")
BAD_FORMS = {
    "purpose: Field required": FILE_HEAD + b"x\r\n" + END,
    "file: Field required": field("purpose", "batch") + END,
    "Did you mean 'batch'": FILE_HEAD + BIG + b"\r\n" + field("purpose", "bacth") + END,
    "Unknown purpose 'batch_output'": field("purpose", "batch_output") + END,
    "Did you mean 'purpose'": WHOLE + field("purpos", "batch") + END,
    "'file' is given twice": WHOLE + WHOLE + END,
    "file=@PATH": field("file", "a.jsonl") + END,
    "must be 'file', not 'data'": WHOLE.replace(b'"file"', b'"data"') + END,
    "from 3600 to 2592000": WHOLE + field("expires_after[seconds]", "60") + END,
    "[seconds]: Field required": WHOLE + field("expires_after[anchor]", "created_at") + END,
    "before its last boundary": WHOLE,
    "not a valid multipart form": b"--B\r\nno header\r\n",
    "over 1000 characters": WHOLE.replace(b'"x"', b'"%b"' % (b"x" * 1001)) + END,
    "over 64 KiB": WHOLE + END + b"x" * 100_000,
}


@pytest.mark.parametrize("cause", BAD_FORMS)
def test_a_bad_form_is_refused_with_its_cause_and_leaves_nothing(service, http, tenant, cause):
    answer = http.post("/v1/files", content=BAD_FORMS[cause], headers=FORM)
    assert answer.status_code in (400, 413)
    assert cause in answer.json()["error"]["message"]
    assert (http.get("/v1/files").json()["data"], stored(service, tenant)) == ([], 0)


def test_a_file_over_a_limit_is_refused_before_it_is_sent_if_it_can_be(service, http, monkeypatch):
    small = sdk_of(service, "small")
    for length, code in ((11 << 30, b"file_too_large"), (1 << 20, b"storage_full")):
        with begin_upload(service, small.api_key, length) as sender:
            sender.sendall(FILE_HEAD)
            answer = sender.makefile("rb")
            assert b" 413 " in answer.readline()
            assert eventually(lambda: code in answer.read1())  # noqa: B023
    first = upload(small, b"x" * 1000)
    with pytest.raises(openai.APIStatusError, match="max_stored_bytes"):
        upload(small)
    small.files.delete(first.id)
    assert upload(small).bytes == 1
    monkeypatch.setattr(file_uploads, "MAX_FILE_BYTES", 0)
    assert http.post("/v1/files", content=iter([WHOLE, END]), headers=FORM).status_code == 413


@pytest.mark.parametrize("stalls", [False, True])
def test_an_upload_that_is_cut_or_stalls_leaves_nothing(service, sdk, tenant, monkeypatch, stalls):
    with begin_upload(service, sdk.api_key, 2 * len(BIG)) as sender:
        sender.sendall(FILE_HEAD + BIG)
        eventually(lambda: stored(service, tenant) == PART_BYTES)
        if stalls:
            monkeypatch.setattr(incoming, "STALL_SECONDS", 0.05)
            sender.sendall(b"x")
            assert b" 408 " in sender.recv(100)
    eventually(lambda: stored(service, tenant) == 0)
    service.run(FileStore(service.settings, service.database).sweep())
    assert not service.sql("SELECT FROM ledger.files WHERE tenant = $1", tenant)


def test_an_idempotency_key_makes_one_file(service, sdk, tenant):
    key = {"extra_headers": {"Idempotency-Key": "k"}}
    with ThreadPoolExecutor() as pool:
        [file_id] = set(pool.map(lambda _: upload(sdk, b"abc", **key).id, range(6)))
    assert upload(sdk, b"abc", **key).id == file_id
    for other in ({"data": b"abd"}, {"data": b"abc", "name": "b"}):
        with pytest.raises(openai.ConflictError, match=file_id):
            upload(sdk, **other, **key)
    assert ([file.id for file in sdk.files.list()], stored(service, tenant)) == ([file_id], 3)
    assert upload(sdk_of(service, f"{tenant}b"), b"abc", **key).id != file_id
    sdk.files.delete(file_id)
    assert upload(sdk, b"abd", **key).id != file_id


def test_a_range_resumes_a_download(sdk, http):
    url, size = f"/v1/files/{upload(sdk, BIG).id}/content", len(BIG)
    spans = {
        "0-0": (0, 1),
        f"{PART_BYTES - 2}-{PART_BYTES + 2}": (PART_BYTES - 2, PART_BYTES + 3),
        f"{size - 9}-": (size - 9, size),
        f"{size - 9}-{2 * size}": (size - 9, size),
        "-5": (size - 5, size),
    }
    for asked, (start, stop) in spans.items():
        answer = http.get(url, headers={"Range": f"bytes={asked}"})
        assert (answer.status_code, answer.content) == (206, BIG[start:stop])
        assert answer.headers["content-range"] == f"bytes {start}-{stop - 1}/{size}"
    assert http.get(url, headers={"Range": f"bytes={size}-"}).status_code == 416
    for ignored in ({"Range": "bytes=5-1"}, {"Range": "bytes=0-1", "If-Range": '"other"'}):
        assert http.get(url, headers=ignored).content == BIG


def test_a_download_that_cannot_be_finished_breaks(service, sdk, http):
    file_id = upload(sdk, BIG).id
    service.sql(
        "UPDATE ledger.file_parts SET data = NULL WHERE file_id = $1 AND start > 0", file_id
    )
    with pytest.raises(httpx.RemoteProtocolError):
        http.get(f"/v1/files/{file_id}/content")


def test_an_outage_of_the_object_store_is_named(ledger_url, tmp_path):
    folder = tmp_path / "files"
    with api_alone(ledger_url, files={"url": folder.as_uri()}) as service:
        sdk = sdk_of(service, "a")
        file = upload(sdk, b"abc")
        assert sdk.files.content(file.id).read() == b"abc"
        folder.rename(tmp_path / "away")
        folder.touch()
        for call in (lambda: upload(sdk), lambda: sdk.files.content(file.id)):
            with pytest.raises(openai.InternalServerError, match="object store is unavailable"):
                call()
        assert sdk.files.list().data == [file]
