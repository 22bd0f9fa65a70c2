# A capture and an apply with no volume: the trail is in the store, and the checkpoint in the target.
#
#   kubectl create secret generic piste --from-literal=SOURCE_PASSWORD=... --from-literal=TARGET_PASSWORD=... \
#       --from-literal=AWS_ACCESS_KEY_ID=... --from-literal=AWS_SECRET_ACCESS_KEY=... \
#       --from-literal=TRAIL_KEY="$(openssl rand -hex 32)"
#   kubectl apply -f piste.yaml
#   kubectl exec deploy/piste-apply-1 -- piste status
#
# Build the image from examples/Dockerfile, and run piste prepare database= for both ends first.
apiVersion: v1
kind: ConfigMap
metadata:
  name: piste
data:
  capture-1.toml: |
    version = 1
    name = "shop"
    dbtype = "postgres"
    server = "shop-db"
    dbname = "shop"
    user = "rep"
    password = "env:SOURCE_PASSWORD"
    dmlinclude = "public.%"
    ddlinclude = "public.%"
    loadinclude = "public.%"
    trailstore = "s3://acme-trails/shop"
    trailregion = "eu-west-1"
    trailkey = "env:TRAIL_KEY"
  apply-1.toml: |
    version = 1
    capturename = "shop"
    dbtype = "postgres"
    server = "reporting-db"
    dbname = "reporting"
    user = "rep"
    password = "env:TARGET_PASSWORD"
    trailstore = "s3://acme-trails/shop"
    trailregion = "eu-west-1"
    trailkey = "env:TRAIL_KEY"
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: piste-capture-1
spec:
  # Kubernetes would restart a displaced capture, so two replicas would take turns.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: piste-capture-1
  template:
    metadata:
      labels:
        app: piste-capture-1
    spec:
      containers:
        - name: capture
          image: piste
          command: [piste-capture, --id, "1"]
          envFrom:
            - secretRef:
                name: piste
          resources:
            requests:
              memory: 256Mi
          volumeMounts:
            - name: home
              mountPath: /var/lib/piste
            - name: config
              mountPath: /var/lib/piste/config
      volumes:
        - name: home
          emptyDir: {}
        - name: config
          configMap:
            name: piste
---
apiVersion: apps/v1
kind: Deployment
metadata:
  name: piste-apply-1
spec:
  # Kubernetes would restart a displaced apply, so two replicas would take turns.
  replicas: 1
  strategy:
    type: Recreate
  selector:
    matchLabels:
      app: piste-apply-1
  template:
    metadata:
      labels:
        app: piste-apply-1
    spec:
      containers:
        - name: apply
          image: piste
          command: [piste-apply, --id, "1"]
          envFrom:
            - secretRef:
                name: piste
          resources:
            requests:
              memory: 512Mi
          volumeMounts:
            - name: home
              mountPath: /var/lib/piste
            - name: config
              mountPath: /var/lib/piste/config
      volumes:
        - name: home
          emptyDir: {}
        - name: config
          configMap:
            name: piste
