# One model on CPUs, with a server in each pod. docs/cluster.md says what to change.
apiVersion: apps/v1
kind: Deployment
metadata:
  name: headrace
spec:
  selector:
    matchLabels: {app: headrace}
  strategy:
    rollingUpdate: {maxUnavailable: 0, maxSurge: 1}
  template:
    metadata:
      labels: {app: headrace}
      annotations: {prometheus.io/scrape: "true", prometheus.io/port: "8080", prometheus.io/path: /metrics}
    spec:
      terminationGracePeriodSeconds: 140 # The wait before the signal, the server's own period, and time to exit.
      enableServiceLinks: false # Their variables, such as SERVING_PORT, would look like settings.
      automountServiceAccountToken: false
      securityContext: {runAsNonRoot: true, runAsUser: 1000, fsGroup: 1000, seccompProfile: {type: RuntimeDefault}}
      containers:
        - name: headrace
          image: headrace:0.1.0 # Built from docker/Dockerfile.
          args: [serve, HuggingFaceTB/SmolLM2-360M-Instruct, --json-output]
          env:
            - {name: OPTION_QUANTIZE, value: int8}
            # Requests past this many wait in the queue, which is what adds pods.
            - {name: OPTION_MAX_ROLLING_BATCH_SIZE, value: "16"}
            - {name: SERVING_SHUTDOWN_GRACE_PERIOD, value: "120"}
            - name: SERVING_API_KEY
              valueFrom:
                secretKeyRef: {name: headrace, key: api-key}
          ports:
            - {name: http, containerPort: 8080}
          resources:
            requests: {cpu: "4", memory: 4Gi}
            limits: {cpu: "4", memory: 4Gi} # The threads and the KV cache are sized from these.
          startupProbe: # Half an hour, for the download.
            httpGet: {path: /ping, port: http}
            periodSeconds: 2
            failureThreshold: 900
          livenessProbe: # It fails only when the model has failed for good. A lost worker is replaced inside the pod.
            httpGet: {path: /ping, port: http}
            periodSeconds: 10
            timeoutSeconds: 5
          readinessProbe: # It also fails while requests would wait for that replacement.
            httpGet: {path: /health, port: http}
            periodSeconds: 2
            timeoutSeconds: 2
          lifecycle:
            preStop: # Traffic keeps coming until every proxy has heard that the pod is going.
              exec: {command: [sleep, "5"]}
          securityContext: {allowPrivilegeEscalation: false, readOnlyRootFilesystem: true, capabilities: {drop: [ALL]}}
          volumeMounts:
            - {name: tmp, mountPath: /tmp}
      volumes:
        - {name: tmp, emptyDir: {}}
---
apiVersion: v1
kind: Service
metadata:
  name: headrace
spec:
  selector: {app: headrace}
  ports:
    - {name: http, port: 80, targetPort: http}
---
apiVersion: autoscaling/v2
kind: HorizontalPodAutoscaler
metadata:
  name: headrace
spec:
  scaleTargetRef: {apiVersion: apps/v1, kind: Deployment, name: headrace}
  minReplicas: 1
  maxReplicas: 8
  metrics: # The one that asks for more pods wins.
    - type: Pods
      pods:
        metric: {name: headrace_queued_requests}
        target: {type: AverageValue, averageValue: "4"}
    - type: Pods # Without this, pods that are full but have no queue would be taken away.
      pods:
        metric: {name: headrace_running_requests}
        target: {type: AverageValue, averageValue: "14"}
  behavior:
    scaleDown: {stabilizationWindowSeconds: 600}
---
apiVersion: policy/v1
kind: PodDisruptionBudget
metadata:
  name: headrace
spec:
  maxUnavailable: 1
  selector:
    matchLabels: {app: headrace}
