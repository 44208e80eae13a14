# Three shards in a StatefulSet. See docs/cluster.md.
#
#   openssl rand -hex 32 > deploy/kubernetes/token
#   kubectl apply -k deploy/kubernetes
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization

resources:
  - service.yaml
  - statefulset.yaml

images:
  - name: apex-replay
    newName: registry.example/apex-replay  # where you pushed it
    newTag: v1

configMapGenerator:
  - name: apex-replay
    files: [replay.toml]
    options:
      # The shards reload the file. A new name for each version would restart them.
      disableNameSuffixHash: true

secretGenerator:
  - name: apex-replay
    files: [token]
    options:
      # Clients refer to it by name.
      disableNameSuffixHash: true
