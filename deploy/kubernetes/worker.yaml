apiVersion: apps/v1
kind: Deployment
metadata:
  name: replique-worker
spec:
  replicas: 2
  strategy:
    rollingUpdate: {maxSurge: 0, maxUnavailable: 1}  # There may be no spare GPU to surge onto.
  selector:
    matchLabels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: worker}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: worker}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "9090"}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 60
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        fsGroup: 10001
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: worker
          image: replique-worker
          args:
            - worker
            - $(MODEL)
            - --listen=0.0.0.0:9000
            - --metrics-listen=0.0.0.0:9090
            - --grammar=replique-grammar:9001
            - --log-format=json
          env:
            - name: MODEL
              valueFrom: {configMapKeyRef: {name: replique, key: MODEL}}
            - name: REPLIQUE_RPC_SECRET
              valueFrom: {secretKeyRef: {name: replique, key: rpc-secret}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: replique, key: hf-token, optional: true}}
          ports:
            - {name: grpc, containerPort: 9000}
            - {name: metrics, containerPort: 9090}
          # Up to half an hour to download and load the model.
          startupProbe: {grpc: {port: 9000}, periodSeconds: 5, failureThreshold: 360}
          readinessProbe: {grpc: {port: 9000}, periodSeconds: 2, timeoutSeconds: 2}
          livenessProbe: {grpc: {port: 9000}, timeoutSeconds: 5, failureThreshold: 12}
          resources:
            requests: {cpu: "4", memory: 16Gi}
            limits: {nvidia.com/gpu: 1}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: models, mountPath: /models}
            - {name: shared-memory, mountPath: /dev/shm}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: models, emptyDir: {}}
        - {name: shared-memory, emptyDir: {medium: Memory}}
---
# Headless, so that gateways see every worker and route by prefix themselves.
apiVersion: v1
kind: Service
metadata:
  name: replique-worker
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: replique, app.kubernetes.io/component: worker}
  ports:
    - {name: grpc, port: 9000}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: replique-worker
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: worker}
