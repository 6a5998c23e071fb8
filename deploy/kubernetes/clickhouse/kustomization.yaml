# Shows how the patch is applied, and lets deploy/check validate it. Put your own manifests in place of the stand-in.
apiVersion: kustomize.config.k8s.io/v1beta1
kind: Kustomization
resources: [stand-in.yaml]
patches:
  - path: wait-for-keeper.yaml
