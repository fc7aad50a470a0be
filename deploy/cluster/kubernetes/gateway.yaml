apiVersion: apps/v1
kind: Deployment
metadata:
  name: turnkeeper
spec:
  replicas: 3
  minReadySeconds: 5
  strategy:
    rollingUpdate:
      maxSurge: 1
      maxUnavailable: 0
  selector:
    matchLabels:
      app.kubernetes.io/name: turnkeeper
  template:
    metadata:
      labels:
        app.kubernetes.io/name: turnkeeper
    spec:
      automountServiceAccountToken: false
      enableServiceLinks: false
      terminationGracePeriodSeconds: 30
      securityContext:
        runAsNonRoot: true
        runAsUser: 10001
        runAsGroup: 10001
        fsGroup: 10001
        seccompProfile:
          type: RuntimeDefault
      topologySpreadConstraints:
        - maxSkew: 1
          topologyKey: kubernetes.io/hostname
          whenUnsatisfiable: ScheduleAnyway
          labelSelector:
            matchLabels:
              app.kubernetes.io/name: turnkeeper
      containers:
        - name: gateway
          image: turnkeeper
          args: [gateway, --bind, lan]
          ports:
            - name: gateway
              containerPort: 18789
          env:
            - name: OPENCLAW_CONFIG_PATH
              value: /config/turnkeeper.json
            - name: OPENCLAW_GATEWAY_TOKEN # Named, so that no pod starts and makes up its own.
              valueFrom:
                secretKeyRef:
                  name: turnkeeper
                  key: OPENCLAW_GATEWAY_TOKEN
          envFrom:
            - secretRef:
                name: turnkeeper
          startupProbe:
            httpGet: { path: /healthz, port: gateway }
            periodSeconds: 1
            failureThreshold: 120
          # /readyz fails while the database is away. A restart would not help with that.
          readinessProbe:
            httpGet: { path: /readyz, port: gateway }
            periodSeconds: 2
            timeoutSeconds: 2
            failureThreshold: 2
          livenessProbe:
            httpGet: { path: /healthz, port: gateway }
            periodSeconds: 10
            timeoutSeconds: 5
            failureThreshold: 3
          lifecycle:
            preStop:
              exec:
                command: [sleep, "5"] # Until the Service has stopped sending new clients here.
          resources:
            requests: { cpu: 500m, memory: 256Mi }
            limits: { memory: 2Gi }
          securityContext:
            allowPrivilegeEscalation: false
            readOnlyRootFilesystem: true
            capabilities:
              drop: [ALL]
          volumeMounts:
            - { name: config, mountPath: /config, readOnly: true }
            - { name: data, mountPath: /data }
            - { name: tmp, mountPath: /tmp }
      volumes:
        - name: config
          configMap:
            name: turnkeeper
        - { name: data, emptyDir: {} }
        - { name: tmp, emptyDir: {} }
---
apiVersion: v1
kind: Service
metadata:
  name: turnkeeper
spec:
  selector:
    app.kubernetes.io/name: turnkeeper
  ports:
    - name: gateway
      port: 18789
      targetPort: gateway
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: turnkeeper
spec:
  maxUnavailable: 1
  unhealthyPodEvictionPolicy: AlwaysAllow # Or a database that is away would block every drain.
  selector:
    matchLabels:
      app.kubernetes.io/name: turnkeeper
