# Only a cache: nothing is saved, and losing it costs time alone.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: replique-redis
spec:
  replicas: 1
  selector:
    matchLabels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: redis}
  template:
    metadata:
      labels: {app.kubernetes.io/name: replique, app.kubernetes.io/component: redis}
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 5
      securityContext:
        runAsNonRoot: true
        runAsUser: 999
        fsGroup: 999
        seccompProfile: {type: RuntimeDefault}
      containers:
        - name: redis
          image: redis:7-alpine
          args:
            - redis-server
            - --requirepass
            - $(REDIS_PASSWORD)
            - --save
            - ""
            - --maxmemory
            - 1gb
            - --maxmemory-policy
            - allkeys-lru
          env:
            - name: REDIS_PASSWORD
              valueFrom: {secretKeyRef: {name: replique, key: redis-password}}
          ports:
            - {name: redis, containerPort: 6379}
          readinessProbe: {tcpSocket: {port: redis}}
          resources:
            requests: {cpu: 100m, memory: 1536Mi}
            limits: {memory: 1536Mi}
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities: {drop: [ALL]}
---
apiVersion: v1
kind: Service
metadata:
  name: replique-redis
spec:
  selector: {app.kubernetes.io/name: replique, app.kubernetes.io/component: redis}
  ports:
    - {name: redis, port: 6379}
