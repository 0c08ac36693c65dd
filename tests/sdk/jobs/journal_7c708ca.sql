-- A journal as release 7c708ca wrote it, for the job in test_resuming.py.
PRAGMA application_id = 1903391338;
PRAGMA user_version = 1;
BEGIN TRANSACTION;
CREATE TABLE batches (
    first INTEGER PRIMARY KEY, count INTEGER NOT NULL, key TEXT NOT NULL, file_id TEXT, id TEXT
);
CREATE TABLE failures (number INTEGER PRIMARY KEY);
INSERT INTO "failures" VALUES(4);
CREATE TABLE output (stamp TEXT NOT NULL);
INSERT INTO "output" VALUES('326 1798613110404201788');
CREATE TABLE results (number INTEGER PRIMARY KEY, result BLOB NOT NULL);
INSERT INTO "results" VALUES(1,CAST('{"id":"batch_req_328c7ddc8684818bd937b60d00000001","custom_id":"1","line":1,"response":{"status_code":200,"request_id":"req_328c7ddc8684818bd937b60d00000001","body":{"id":"chatcmpl-req_328c7ddc8684818bd937b60d00000001-d3f5879e","object":"chat.completion","created":1798613110,"model":"chat","choices":[{"index":0,"message":{"role":"assistant","content":" sora leka veto"},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":3,"completion_tokens":3,"total_tokens":6,"prompt_tokens_details":{"cached_tokens":0}}}},"error":null}' AS BLOB));
INSERT INTO "results" VALUES(2,CAST('{"id":"batch_req_328c7ddc8684818bd937b60d00000002","custom_id":"2","line":2,"response":{"status_code":200,"request_id":"req_328c7ddc8684818bd937b60d00000002","body":{"id":"chatcmpl-req_328c7ddc8684818bd937b60d00000002-d6964eef","object":"chat.completion","created":1798613110,"model":"chat","choices":[{"index":0,"message":{"role":"assistant","content":" sora leka veto"},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":3,"completion_tokens":3,"total_tokens":6,"prompt_tokens_details":{"cached_tokens":0}}}},"error":null}' AS BLOB));
INSERT INTO "results" VALUES(3,CAST('{"id":"batch_req_328c7ddc8684818bd937b60d00000003","custom_id":"3","line":3,"response":{"status_code":200,"request_id":"req_328c7ddc8684818bd937b60d00000003","body":{"id":"chatcmpl-req_328c7ddc8684818bd937b60d00000003-e45522ba","object":"chat.completion","created":1798613110,"model":"chat","choices":[{"index":0,"message":{"role":"assistant","content":" tadi keti sepa"},"logprobs":null,"finish_reason":"length"}],"usage":{"prompt_tokens":3,"completion_tokens":3,"total_tokens":6,"prompt_tokens_details":{"cached_tokens":0}}}},"error":null}' AS BLOB));
INSERT INTO "results" VALUES(4,CAST('{"id":"batch_req_328c7ddc8684818bd937b60d00000004","custom_id":"4","line":4,"response":{"status_code":400,"request_id":"req_328c7ddc8684818bd937b60d00000004","body":{"error":{"message":"The prompt has 3 tokens and max_tokens asks for 999999 more, but the model''s maximum context length is 131072 tokens. Lower max_tokens to 131069.","type":"invalid_request_error","param":null,"code":"context_length_exceeded"}}},"error":null}' AS BLOB));
CREATE TABLE sent (
    number INTEGER PRIMARY KEY, fingerprint BLOB NOT NULL, occurrence INTEGER NOT NULL,
    UNIQUE (fingerprint, occurrence)
);
INSERT INTO "sent" VALUES(1,X'1DD0F01F3056975EDB2360691CF9F534',1);
INSERT INTO "sent" VALUES(2,X'483BAE94376D1BBBE67CCD861DDDC6A1',1);
INSERT INTO "sent" VALUES(3,X'40392FEEDE2FF7D2D8C4D4D80B43B0DD',1);
INSERT INTO "sent" VALUES(4,X'5AACCFE605BF900C36C20343BAC114C8',1);
COMMIT;
