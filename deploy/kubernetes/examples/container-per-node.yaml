# 2 nodes of 8 ranks under torchrun. Put in your own image, with hang-exporter installed.
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    batch.kubernetes.io/job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  completions: 2
  parallelism: 2
  backoffLimit: 0
  template:
    metadata:
      labels:
        hang-exporter/scrape: "true"
    spec:
      subdomain: train
      restartPolicy: Never
      containers:
        - name: trainer
          image: registry.example.com/your-training-image
          command: [hang-exporter, run, --]
          args:
            - torchrun
            - --nnodes=2
            - --nproc-per-node=8
            - --node-rank=$(NODE_RANK)
            - --master-addr=train-0.train
            - --master-port=29500
            - train.py
          env:
            - name: OTEL_EXPORTER_PROMETHEUS_HOST # the default, localhost, cannot be scraped
              value: 0.0.0.0
            - name: NODE_NAME
              valueFrom: {fieldRef: {fieldPath: spec.nodeName}}
            - name: POD_NAMESPACE
              valueFrom: {fieldRef: {fieldPath: metadata.namespace}}
            - name: JOB_NAME
              valueFrom:
                fieldRef:
                  fieldPath: metadata.labels['batch.kubernetes.io/job-name']
            - name: NODE_RANK
              valueFrom:
                fieldRef:
                  fieldPath: metadata.annotations['batch.kubernetes.io/job-completion-index']
          ports:
            - {name: hang-metrics, containerPort: 9464}
          securityContext:
            capabilities:
              add: [SYS_PTRACE] # for py-spy; leave it out where the cluster's policy forbids it
          resources:
            limits: {nvidia.com/gpu: "8"}
          volumeMounts:
            - {name: shm, mountPath: /dev/shm}
      volumes:
        - name: shm
          emptyDir: {medium: Memory}
