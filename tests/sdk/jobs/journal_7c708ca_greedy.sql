-- A journal from the code of release 7c708ca, with made-up answers, for test_spending.py.
PRAGMA application_id = 1903391338;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batches (
    first INTEGER PRIMARY KEY, count INTEGER NOT NULL, key TEXT NOT NULL, file_id TEXT, id TEXT
);
CREATE TABLE failures (number INTEGER PRIMARY KEY);
CREATE TABLE output (stamp TEXT NOT NULL);
CREATE TABLE results (number INTEGER PRIMARY KEY, result BLOB NOT NULL);
INSERT INTO "results" VALUES(1,CAST('{"id":"batch_req_1","custom_id":"1","line":1,"response":{"status_code":200,"body":{"model":"chat","choices":[{"message":{"content":"first"},"finish_reason":"stop"}]}},"error":null}' AS BLOB));
INSERT INTO "results" VALUES(2,CAST('{"id":"batch_req_2","custom_id":"2","line":2,"response":{"status_code":200,"body":{"model":"chat","choices":[{"message":{"content":"second"},"finish_reason":"stop"}]}},"error":null}' AS BLOB));
INSERT INTO "results" VALUES(3,CAST('{"id":"batch_req_3","custom_id":"3","line":3,"response":{"status_code":200,"body":{"model":"chat","choices":[{"message":{"content":"third"},"finish_reason":"stop"}]}},"error":null}' AS BLOB));
CREATE TABLE sent (
    number INTEGER PRIMARY KEY, fingerprint BLOB NOT NULL, occurrence INTEGER NOT NULL,
    UNIQUE (fingerprint, occurrence)
);
INSERT INTO "sent" VALUES(1,X'2DA49DA846D45DF9B6C2F3C53622E24A',1);
INSERT INTO "sent" VALUES(2,X'371F3DF7BC638A728B8E12B98F03AFD9',1);
INSERT INTO "sent" VALUES(3,X'FE1675259F9F26B7118D5ADFA9DB30FC',1);
COMMIT;
