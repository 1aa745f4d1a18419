import json

from replique.batch.records import Record, Request

VERSION_1 = (
    b'{"id":"batch_req_7bf70c922aa11b1e04e3e1675561301a","custom_id":"a","response":{"status_c'
    b'ode":200,"request_id":"req_7bf70c922aa11b1e04e3e1675561301a","body":{"id":"cmpl-7bf70c92'
    b'2aa11b1e04e3e1675561301a","created":0,"system_fingerprint":"fp_1","choices":[{"token_ids'
    b'":[7]}]}},"error":null,"request":{"url":"/v1/completions","body":{"prompt":"\\u00e9","see'
    b'd":1}},"version":1}\n'
)


def test_a_record_of_version_1_is_read_and_written_with_the_same_bytes():
    record = Record.read(json.loads(VERSION_1))
    assert record.request == Request("/v1/completions", {"prompt": "é", "seed": 1})
    assert record.fingerprint == "fp_1"
    assert record.to_line() == VERSION_1
