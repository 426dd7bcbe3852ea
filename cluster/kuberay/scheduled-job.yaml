# A retraining run every day, each on a cluster like that of job.yaml. See docs/how-to/deploy.md.
apiVersion: ray.io/v1
kind: RayCronJob
metadata:
  name: embedforest-retrain
spec:
  schedule: "0 3 * * *"  # on the operator's clock, normally UTC
  jobTemplate:
    entrypoint: embedforest retrain /etc/embedforest/pipeline.yaml --out s3://BUCKET/runs/retraining
    activeDeadlineSeconds: 42000  # a retry starts it again, so two of these must fit in the interval, or clusters overlap
    shutdownAfterJobFinishes: true
    ttlSecondsAfterFinished: 600
    backoffLimit: 1  # a second attempt resumes from the finished stages
    submitterPodTemplate:
      metadata: &member
        labels: {app.kubernetes.io/part-of: embedforest}
      spec:
        restartPolicy: Never
        containers:
          - {name: submitter, image: &image "REGISTRY/embedforest:0.1.0"}
    rayClusterSpec:
      rayVersion: 2.61.0
      authOptions: {mode: token}  # KubeRay draws the token and keeps it in a Secret
      headGroupSpec:
        serviceType: ClusterIP
        rayStartParams: {num-cpus: "0"}  # it runs the driver and no workers
        template:
          metadata: *member
          spec:
            serviceAccountName: embedforest
            securityContext: &user {runAsNonRoot: true, runAsUser: 1000}
            containers:
              - name: head
                image: *image
                envFrom: &secrets
                  - secretRef: {name: embedforest}
                resources:
                  limits: {cpu: "8", memory: 56Gi}
                volumeMounts:
                  - {name: pipeline, mountPath: /etc/embedforest, readOnly: true}
            volumes:
              - {name: pipeline, configMap: {name: embedforest-pipeline}}
      workerGroupSpecs:
        - groupName: network
          replicas: 4
          minReplicas: 4
          maxReplicas: 4
          rayStartParams: {}
          template:
            metadata: *member
            spec:
              serviceAccountName: embedforest
              securityContext: *user
              tolerations:
                - {key: nvidia.com/gpu, operator: Exists, effect: NoSchedule}
              containers:
                - name: worker
                  image: *image
                  envFrom: *secrets
                  resources:
                    limits: {cpu: "44", memory: 160Gi, nvidia.com/gpu: "4"}
        # Forest workers take the pods with the most CPUs, so these must have more than the GPU pods.
        - groupName: forest
          replicas: 8
          minReplicas: 8
          maxReplicas: 8
          rayStartParams: {}
          template:
            metadata: *member
            spec:
              serviceAccountName: embedforest
              securityContext: *user
              containers:
                - name: worker
                  image: *image
                  envFrom: *secrets
                  resources:
                    limits: {cpu: "60", memory: 230Gi}
