# Create the `replique` Secret (see docs/deployment.md), name your images and model below, then:
#
#   kubectl apply -k deploy/kubernetes

apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [gateway.yaml, worker.yaml, grammar.yaml, redis.yaml]

configMapGenerator:
  - name: replique
    literals: [MODEL=HuggingFaceTB/SmolLM2-135M-Instruct]

images:
  - {name: replique-gateway, newName: registry.example.com/replique-gateway, newTag: latest}
  - {name: replique-worker, newName: registry.example.com/replique-worker, newTag: latest}
  - {name: replique-grammar, newName: registry.example.com/replique-grammar, newTag: latest}
