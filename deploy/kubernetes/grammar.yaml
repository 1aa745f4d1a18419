apiVersion: apps/v1
kind: Deployment
metadata:
  name: replique-grammar
spec:
  selector:
    matchLabels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: grammar}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: grammar}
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
        - name: grammar
          image: replique-grammar
          args:
            - grammar
            - --listen=0.0.0.0:9001
            - --metrics-listen=0.0.0.0:9090
            - --log-format=json
          env:
            - name: REPLIQUE_RPC_SECRET
              valueFrom: {secretKeyRef: {name: replique, key: rpc-secret}}
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: replique, key: redis-password}}
            - name: REPLIQUE_REDIS_URL
              value: redis://:$(REDIS_PASSWORD)@replique-redis:6379
          ports:
            - {name: grpc, containerPort: 9001}
            - {name: metrics, containerPort: 9090}
          startupProbe: {grpc: {port: 9001}, periodSeconds: 2, failureThreshold: 90}
          readinessProbe: {grpc: {port: 9001}, periodSeconds: 2, timeoutSeconds: 2}
          livenessProbe: {grpc: {port: 9001}, timeoutSeconds: 5}
          # A pod uses one core. Add pods, not cores.
          resources:
            requests: {cpu: "1", memory: 1Gi}
            limits: {memory: 2Gi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
          volumeMounts:
            - {name: scratch, mountPath: /tmp}
      volumes:
        - {name: scratch, emptyDir: {}}
---
# Headless, so that workers see every pod and spread their sessions themselves.
apiVersion: v1
kind: Service
metadata:
  name: replique-grammar
spec:
  clusterIP: None
  selector: {app.kubernetes.io/name: replique, app.kubernetes.io/component: grammar}
  ports:
    - {name: grpc, port: 9001}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: replique-grammar
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: replique-grammar}
  minReplicas: 2
  maxReplicas: 32
  metrics:
    # Masks must be back within a decode step, so leave each pod half idle.
    - type: Resource
      resource:
        name: cpu
        target: {type: Utilization, averageUtilization: 50}
  behavior:
    scaleDown:
      stabilizationWindowSeconds: 600
