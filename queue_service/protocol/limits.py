"""The limits that the service and its clients both need to know."""

MAX_REQUEST_BYTES = 16 << 20
"""One envelope, and one call to the API."""

MAX_RECORD_BYTES = 2 * MAX_REQUEST_BYTES
"""One Kafka record: room for the largest request with what we add to it."""

MAX_EXPANDED_BATCH_BYTES = 2 * MAX_RECORD_BYTES
"""One compressed batch of Kafka records, once it is expanded."""

MAX_MESSAGES = 10_000
MAX_CONTENT_PARTS = 10_000
"""In all the messages of a request."""

MAX_ARRAY_ITEMS = 1000
MAX_PAGE_ITEMS = 1000
MAX_METADATA_BYTES = 16 << 10
MAX_METADATA_KEYS = 64
MAX_WAIT_SECONDS = 300

MAX_SELECTOR_KEYS = 16
"""The keys of metadata that one selector may name."""

MAX_PAUSES = 100
"""The most pauses that a tenant can create. Admins get as many on each tenant, and on all."""

MAX_FILE_BYTES = 10 << 30
MAX_BATCH_LINES = 10_000_000
