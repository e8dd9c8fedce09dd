# Two nodes of two ranks. Name your own image below, then:
#   openssl rand -hex 32 | kubectl create secret generic train-token --from-file=token=/dev/stdin
#   kubectl apply -f scripts/examples/kubernetes-job.yaml
apiVersion: v1
kind: Service
metadata:
  name: train
spec:
  # Headless, so that each pod has a name of its own: train-0.train, train-1.train.
  clusterIP: None
  publishNotReadyAddresses: true
  selector:
    job-name: train
---
apiVersion: batch/v1
kind: Job
metadata:
  name: train
spec:
  completionMode: Indexed
  # These two and --nnodes are the same number.
  completions: 2
  parallelism: 2
  # A failure ends every node, and a pod that was restarted alone would wait for the others in vain.
  backoffLimit: 0
  template:
    spec:
      subdomain: train
      restartPolicy: Never
      # Longer than --grace.
      terminationGracePeriodSeconds: 30
      containers:
        - name: train
          # An image with dlaunch installed and scripts/train.py in its working directory.
          image: example.com/train:latest
          command:
            - dlaunch
            - --nnodes=2
            - --nproc=2
            - --store=tcp://train-0.train:29400
            - scripts/train.py
          env:
            - name: DLAUNCH_TOKEN
              valueFrom:
                secretKeyRef:
                  name: train-token
                  key: token
          resources:
            requests:
              cpu: "2"
              memory: 2Gi
          volumeMounts:
            - name: shm
              mountPath: /dev/shm
      volumes:
        # A container's own /dev/shm has 64 MiB, too little for MPI, NCCL and data loaders.
        - name: shm
          emptyDir:
            medium: Memory
