# Secrets come from the Secret `queue-service`, as variables such as QS_POSTGRES__URL.
auth: keys
kafka: {bootstrap_servers: "kafka:9092", partitions: 12}
ray:
  address: queue-service-ray-head-svc:6379
  labels: {queue-service/node: cpu}
# ray.yaml gives a node 50 s to drain.
workers: {drain: 20s}

# Each pool has a worker group in ray.yaml, and costs nothing until it has a backlog.
default_model: chat
models:
  - name: chat
    weights: Qwen/Qwen2.5-7B-Instruct
    engine: {type: vllm, args: {max_model_len: 8192}}
    accelerator: {type: L4, labels: {ray.io/market-type: on-demand}}
    replicas: {min: 0, max: 2}
  - name: chat
    weights: Qwen/Qwen2.5-7B-Instruct
    engine: {type: vllm, args: {max_model_len: 8192}}
    accelerator: {type: L4, labels: {ray.io/market-type: spot}}
    replicas: {min: 0, max: 16}
  - name: large
    weights: Qwen/Qwen3-235B-A22B-Instruct-2507
    engine: {type: vllm, args: {max_model_len: 32768}}
    accelerator: {type: H100, count: 16, hosts: 2}
    replicas: {min: 0, max: 2}
  - name: medium
    weights: Qwen/Qwen2.5-72B-Instruct
    engine: {type: vllm, args: {max_model_len: 8192}}
    accelerator: {type: TPU-V6E, topology: 4x4}
    replicas: {min: 0, max: 2}
