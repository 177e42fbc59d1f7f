# Give skate a namespace of its own: whoever may create pods in one can read all its Secrets.
apiVersion: v1
kind: Namespace
metadata:
  name: skate
  labels:
    pod-security.kubernetes.io/enforce: restricted
