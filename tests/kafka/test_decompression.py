import pytest
from aiokafka import codec

from queue_service.kafka import decompression

LIMIT = 100_000
CODECS = {
    "gzip": (1, codec.gzip_encode),
    "snappy of Java": (2, codec.snappy_encode),
    "snappy": (2, lambda data: codec.snappy_encode(data, xerial_compatible=False)),
    "lz4": (3, codec.lz4_encode),
    "zstd": (4, codec.zstd_encode),
}


@pytest.mark.parametrize("name", CODECS)
def test_a_codec_expands_up_to_the_limit_and_no_further(name, monkeypatch):
    monkeypatch.setattr(decompression, "MAX_EXPANDED_BATCH_BYTES", LIMIT)
    number, encode = CODECS[name]
    data = b"0123456789" * (LIMIT // 10)
    assert decompression.decompress(number, memoryview(encode(data))) == data
    for bad in (encode(data + b"!"), encode(data * 50), b"damaged" * 9):
        with pytest.raises(decompression.DecompressionError):
            decompression.decompress(number, memoryview(bad))
