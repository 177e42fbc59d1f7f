# All that the autoscaler needs. Workers get no access to Kubernetes.
apiVersion: v1
kind: ServiceAccount
metadata:
  name: skate-head
---
apiVersion: rbac.authorization.k8s.io/v1
kind: Role
metadata:
  name: skate-autoscaler
rules:
  - apiGroups: [""]
    resources: [pods]
    verbs: [create, list, delete]
---
apiVersion: rbac.authorization.k8s.io/v1
kind: RoleBinding
metadata:
  name: skate-autoscaler
roleRef:
  apiGroup: rbac.authorization.k8s.io
  kind: Role
  name: skate-autoscaler
subjects:
  - kind: ServiceAccount
    name: skate-head
