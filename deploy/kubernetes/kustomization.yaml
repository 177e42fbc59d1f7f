# A head, its Redis, and an autoscaler that makes worker pods. See docs/autoscaling.md.
#
#   printf 'token=%s\nredis-password=%s\n' $(openssl rand -hex 32) $(openssl rand -hex 32) \
#       > deploy/kubernetes/secrets.env
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
namespace: skate
resources:
  - namespace.yaml
  - role.yaml
  - redis.yaml
  - head.yaml
secretGenerator:
  - name: skate
    envs: [secrets.env]
configMapGenerator:
  - name: skate
    files: [cluster.yaml]
generatorOptions:
  # Workers name the Secret too, and a changed cluster.yaml then needs no restart of the head.
  disableNameSuffixHash: true
