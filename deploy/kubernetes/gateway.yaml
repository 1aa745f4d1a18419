apiVersion: apps/v1
kind: Deployment
metadata:
  name: replique-gateway
spec:
  replicas: 2
  selector:
    matchLabels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: gateway}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: gateway}
      # No scrape annotation: /metrics wants the API key, so it needs a job of its own.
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
        - name: gateway
          image: replique-gateway
          args:
            - gateway
            - $(MODEL)
            - --workers=replique-worker:9000
            - --host=0.0.0.0
            - --port=8000
            - --log-format=json
          env:
            - name: MODEL
              valueFrom: {configMapKeyRef: {name: replique, key: MODEL}}
            - name: REPLIQUE_API_KEY
              valueFrom: {secretKeyRef: {name: replique, key: api-key}}
            - name: REPLIQUE_RPC_SECRET
              valueFrom: {secretKeyRef: {name: replique, key: rpc-secret}}
            - name: HF_TOKEN
              valueFrom: {secretKeyRef: {name: replique, key: hf-token, optional: true}}
          ports:
            - {name: http, containerPort: 8000}
          # /health fails while no worker is up, which a restart would not mend.
          readinessProbe: {httpGet: {path: /health, port: http}, periodSeconds: 2}
          startupProbe: {tcpSocket: {port: http}, periodSeconds: 2, failureThreshold: 150}
          livenessProbe: {tcpSocket: {port: http}}
          lifecycle:
            preStop: {sleep: {seconds: 5}}  # Until the Service stops sending new requests.
          resources:
            requests: {cpu: "1", memory: 512Mi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
            - {name: models, mountPath: /models}
      volumes:
        - {name: scratch, emptyDir: {}}
        - {name: models, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: replique-gateway
spec:
  selector: {app.kubernetes.io/name: replique, app.kubernetes.io/component: gateway}
  ports:
    - {name: http, port: 8000}
