# What both jobs need in their namespace. See docs/how-to/deploy.md.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: embedforest  # bind it to a cloud role that can read the log and write --out
---
# Ray's dashboard and LightGBM's sockets listen on the pod's address. Only the job's own pods may reach them, and
# KubeRay's operator the dashboard.
apiVersion: networking.k8s.io/v1
kind: NetworkPolicy
metadata:
  name: embedforest
spec:
  podSelector: &members
    matchLabels: {app.kubernetes.io/part-of: embedforest}
  policyTypes: [Ingress]
  ingress:
    - from:
        - podSelector: *members
    - from:
        - namespaceSelector: {}
          podSelector:
            matchLabels: {app.kubernetes.io/component: kuberay-operator}
      ports:
        - {port: 8265, protocol: TCP}
