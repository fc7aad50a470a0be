# Gateways on a PostgreSQL of yours. Make the Secret first: see docs/cluster.md.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources:
  - gateway.yaml
images:
  - name: turnkeeper
    newName: registry.example.com/turnkeeper # Where you pushed the image of deploy/Dockerfile.
    newTag: latest
# A change to the file gives it a new name, and so restarts the gateways one by one.
configMapGenerator:
  - name: turnkeeper
    files:
      - turnkeeper.json
