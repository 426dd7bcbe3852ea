# For Ray's cluster launcher: 16 GPUs for the network, and 8 servers for the forest. See docs/how-to/deploy.md.
# Replace the values in capitals, then: ray up cluster/ray-aws.yaml
cluster_name: embedforest
max_workers: 12

provider:
  type: aws
  region: us-east-1
  availability_zone: us-east-1a
  use_internal_ips: true
  cache_stopped_nodes: false

auth:
  ssh_user: ubuntu

docker:
  image: REGISTRY/embedforest:0.1.0
  container_name: embedforest
  run_options:
    - --ulimit nofile=65536:65536
    - --env-file /home/ubuntu/embedforest.env

# Each node reads its secrets with its own role. The parameter holds NAME=value lines: RAY_AUTH_TOKEN,
# MLFLOW_TRACKING_URI and any MLflow credentials.
initialization_commands:
  - >-
    umask 077 && aws ssm get-parameter --region us-east-1 --name /embedforest/env --with-decryption
    --query Parameter.Value --output text > /home/ubuntu/embedforest.env
  - aws ecr get-login-password --region us-east-1 | docker login --username AWS --password-stdin REGISTRY

head_node_type: head
available_node_types:
  head:
    resources: {CPU: 0}  # it runs the driver and no workers
    node_config: &node
      InstanceType: r6i.2xlarge
      ImageId: IMAGE_ID  # Ubuntu with Docker, the AWS CLI, NVIDIA's container toolkit and driver 580 or later
      IamInstanceProfile: {Name: INSTANCE_PROFILE}
      SubnetIds: [PRIVATE_SUBNET]
      SecurityGroupIds: [SECURITY_GROUP]  # open to itself, and to SSH from you
      BlockDeviceMappings:
        - {DeviceName: /dev/sda1, Ebs: {VolumeSize: 300, VolumeType: gp3, Encrypted: true}}
  network:
    min_workers: 4
    max_workers: 4
    resources: {CPU: 48, GPU: 4}
    docker:
      worker_run_options: [--env NVIDIA_VISIBLE_DEVICES=all]  # the launcher's --runtime=nvidia alone shows no GPU
    node_config: {<<: *node, InstanceType: g5.12xlarge}
  # Forest workers take the nodes with the most CPUs, so these must have more than the GPU nodes.
  forest:
    min_workers: 8
    max_workers: 8
    resources: {CPU: 64}
    node_config: {<<: *node, InstanceType: m6i.16xlarge}

# The image has everything, and the launcher's defaults would install another Ray.
setup_commands: []
head_setup_commands: []
worker_setup_commands: []

head_start_ray_commands:
  - ray stop
  - ray start --head --port=6379 --dashboard-host=127.0.0.1 --autoscaling-config=~/ray_bootstrap_config.yaml
worker_start_ray_commands:
  - ray stop
  - ray start --address=$RAY_HEAD_IP:6379
